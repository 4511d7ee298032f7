"""This package has the tasks and tools of the shipped recipes, which need no download."""
