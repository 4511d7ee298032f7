"""How much memory a run takes, worked out from its config and its model's config.json, without torch."""
