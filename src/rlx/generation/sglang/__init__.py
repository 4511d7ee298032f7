"""`generation=sglang`."""
