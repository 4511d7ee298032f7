"""The training loop, and what surrounds each of its steps."""
