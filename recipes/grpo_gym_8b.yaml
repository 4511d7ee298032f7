# Asynchronous maths with a Python sandbox in NeMo Gym: an 8B model on 8 + 8 nodes. Not yet run at this scale.
# Replace data.train with your own rows, and build Gym with the package that its ns_tools server requires:
#   make gym GYM_PACKAGES='nemo-skills-tools @ git+https://github.com/NVIDIA-NeMo/Skills.git@da85a881d972e6fec847b90cf553a0bf9bf10638#subdirectory=tools'
defaults:
  - override /algorithm: async_grpo
  - override /generation: vllm
  - override /env: gym
  - override /cluster: slurm
model:
  name: Qwen/Qwen3-8B
  max_seq_len: 32768
env:
  configs:
    - resources_servers/ns_tools/configs/ns_tools.yaml
    - resources_servers/math_with_judge/configs/math_with_judge.yaml
data:
  train: generated:rlx.examples.gym.python_tasks
  validation_fraction: 0.01
algorithm:
  prompts_per_step: 128
  group_size: 16
policy:
  shard_size: 8
  context_parallel: 2
  activation_checkpointing: true
generation:
  max_new_tokens: 8192
rollout:
  max_turns: 16
run:
  steps: 500
cluster:
  nodes: 16
  gpus_per_node: 8
  time: "04:00:00"
  services:
    sandbox:  # where ns_tools looks by default: port 6000 of the node that Gym runs on
      image: nemo-skills-sandbox.sqsh
      # With these variables, the script would wait for a copy of itself on every node of the job, and then fail.
      command: env -u SLURM_JOB_NODELIST -u SLURM_JOB_ID /start-with-nginx.sh
      port: 6000
      health: /health
      variables:
        SANDBOX_WORKER_BASE_PORT: 6001  # its default lies among the ports of outgoing connections
