"""`generation=vllm`."""
