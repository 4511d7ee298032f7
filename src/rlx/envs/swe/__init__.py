"""`env=swe`: the model repairs a repository through a shell, and hidden tests judge the result."""
