"""HTML explanations, the evaluation report, and the prediction job that writes files for each image."""
