# FSDP in the least GPU memory: weights and optimizer lie in host memory, and each layer is recomputed.
defaults: [fsdp, _self_]
cpu_offload: true
activation_checkpointing: true
