# DAPO on maths with Qwen3.5-35B-A3B, a hybrid and a mixture of experts, on 4 nodes. Not yet run at this scale.
# Install flash-linear-attention and causal-conv1d beside rlx for the recurrent layers' kernels.
defaults:
  - override /algorithm: dapo
  - override /generation: vllm
  - override /cluster: slurm
model:
  name: Qwen/Qwen3.5-35B-A3B
  max_seq_len: 10240
data:
  train: agentica-org/DeepScaleR-Preview-Dataset
  validation_fraction: 0.02
  prompt_template: |-
    {prompt}
    Reason step by step, and put the final answer in \boxed{}.
algorithm:
  prompts_per_step: 32
  group_size: 16
policy:
  expert_parallel: 8
  router_replay: true
generation:
  tensor_parallel: 4
  max_new_tokens: 8192
optim:
  lr: 1.0e-6
  warmup_steps: 10
run:
  steps: 300
cluster:
  nodes: 4
  gpus_per_node: 8
  time: "04:00:00"
