# Repository repairs with a 30B mixture of experts on 16 nodes, TensorRT-LLM and Megatron. Not yet run at this scale.
# It trains on SWE-Gym and validates on SWE-bench Verified. First get the images and check the rows:
#   python -m rlx.envs.swe.check --pull +recipe=grpo_swe_30b
defaults:
  - override /algorithm: async_grpo
  - override /policy: megatron
  - override /generation: trtllm
  - override /env: swe
  - override /cluster: slurm
model:
  name: Qwen/Qwen3-30B-A3B-Instruct-2507
  max_seq_len: 131072
env:
  image: images/{image_name}.sif
  test_timeout: 1800
  sandbox:
    timeout: 120
    memory_mb: 8192
    disk_mb: 4096
    overlay: true
    max_processes: 1024
data:
  train: SWE-Gym/SWE-Gym
  validation: SWE-bench/SWE-bench_Verified
algorithm:
  prompts_per_step: 64
  group_size: 8
policy:
  tensor_parallel: 2
  context_parallel: 8
  pipeline_parallel: 2
  expert_parallel: 8
  micro_batch_tokens: 131072
  activation_checkpointing: true
generation:
  tensor_parallel: 2
  max_new_tokens: 8192
rollout:
  max_turns: 200
run:
  steps: 300
cluster:
  nodes: 16
  gpus_per_node: 8
  time: "04:00:00"
