"""`env=gym`: NeMo Gym plays the episodes, and calls the model through the endpoint."""
