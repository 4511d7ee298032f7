"""Schemas, their registration with Hydra, and the checks. Nothing here imports torch."""
