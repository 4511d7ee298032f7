"""This package holds what only a run on a CPU needs. models/device.py and models/tree_attention.py enter it."""
