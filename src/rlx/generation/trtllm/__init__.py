"""`generation=trtllm`."""
