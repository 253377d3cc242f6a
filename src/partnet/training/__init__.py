"""Training. `pipeline.train` is the entry point, and runs the trainer that the recipe selects."""
