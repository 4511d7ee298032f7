"""`policy=megatron`: megatron-core's layers, schedules and optimizer, with Hugging Face's names outside."""
