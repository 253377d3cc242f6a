"""Classification, calibration and part metrics, for the predictions of any method."""
