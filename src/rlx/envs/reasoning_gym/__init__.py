"""`env=reasoning_gym` trains on that library's tasks. The library is imported only when this environment is built."""
