"""The embedded engine, which runs the transformers model itself."""
