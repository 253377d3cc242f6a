"""Prediction without torch: the public `Model`, the backend interface, post-processing and output files."""
