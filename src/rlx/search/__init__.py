"""Searches: sweeps in which Hydra's Optuna sweeper chooses each member from the results of the earlier ones."""
