"""`python -m rlx.doctor`: qualifies a machine, with no network and no downloaded model."""
