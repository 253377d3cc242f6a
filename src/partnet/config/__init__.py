"""The configuration of a run, and the built-in recipes."""
