"""Predictions in the forms that other tools read: tables, sorted directories, counts, XMP and MegaDetector JSON."""
