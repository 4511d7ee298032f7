"""This package estimates a run's memory from its config and its model's config.json, without torch."""
