# PPO on the quickstart's word problems, in minutes on a CPU.
defaults:
  - override /algorithm: ppo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: generated
  validation: generated

algorithm:
  prompts_per_step: 6
  group_size: 8
  gae_lambda: 1.0
  critic_lr: 3.0e-5
  critic_warmup_steps: 2

generation:
  max_new_tokens: 16

optim:
  lr: 1.0e-5

run:
  steps: 14
  validate_every: 0

checkpoint:
  every: 14
