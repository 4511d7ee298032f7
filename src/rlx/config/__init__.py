"""This package holds the schemas, their registration with Hydra, and the checks. Nothing here imports torch."""
