"""Measurements of partnet beside its baselines. Run each as `python -m benchmarks.NAME --help`."""
