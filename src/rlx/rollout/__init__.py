"""From tasks to scored groups of trajectories, within the staleness bound."""
