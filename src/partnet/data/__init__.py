"""Image decoding, data set readers, duplicate detection and validation."""
