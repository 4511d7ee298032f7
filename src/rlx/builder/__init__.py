"""From a checked config to the running parts that a trainer is given."""
