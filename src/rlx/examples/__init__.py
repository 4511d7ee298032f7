"""Tasks and tools for the shipped recipes, which need no download."""
