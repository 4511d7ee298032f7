# Asynchronous tool use and maths in NeMo Gym with Nemotron 3 Nano, on 4 + 4 nodes. Not yet run at this scale.
# Replace data.train with your own rows. Install mamba-ssm and causal-conv1d beside rlx for the Mamba layers' kernels.
defaults:
  - override /algorithm: async_grpo
  - override /generation: vllm
  - override /env: gym
  - override /cluster: slurm
model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  max_seq_len: 49152
env:
  configs:
    - resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml
    - resources_servers/math_with_judge/configs/math_with_judge.yaml
data:
  train: generated:rlx.examples.gym.tasks
  validation: generated:rlx.examples.gym.tasks
algorithm:
  prompts_per_step: 128
  group_size: 16
policy:
  expert_parallel: 8
  context_parallel: 4
  router_bias_rate: 1.0e-3
generation:
  tensor_parallel: 2
  max_new_tokens: 16384
rollout:
  max_turns: 16
optim:
  lr: 3.0e-6
  warmup_steps: 10
run:
  steps: 500
cluster:
  nodes: 8
  gpus_per_node: 8
  time: "04:00:00"
