"""Objects in other processes, called as if they were here. Nothing in this package imports more than Python's own."""
