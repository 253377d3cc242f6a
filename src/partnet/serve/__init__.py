"""The HTTP API, the prediction page and the review page."""
