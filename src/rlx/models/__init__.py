"""Running a transformers model over a forest of prefixes. Policies and the embedded engine share this."""
