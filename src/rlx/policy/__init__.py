"""Policies: they score tokens and update the model, and know no objective."""
