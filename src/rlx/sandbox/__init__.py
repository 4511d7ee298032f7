"""This package runs the code that the model wrote, in isolation."""
