"""Where policies and engines run, and how weights travel between them."""
