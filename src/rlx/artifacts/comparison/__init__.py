"""Compares runs, for the report and for rlx.status: over seeds, over checkpoints, and prompt by prompt."""
