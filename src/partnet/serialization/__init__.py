"""The model directory: its metadata, its files and the migration of released formats."""
