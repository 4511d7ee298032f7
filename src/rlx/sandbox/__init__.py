"""Where code that the model wrote is run."""
