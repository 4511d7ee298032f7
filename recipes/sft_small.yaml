# SFT: a small model learns to show its sum and stop, in minutes on a CPU.
defaults:
  - override /algorithm: sft

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: generated:rlx.examples.sums.demonstrations
  validation: generated:rlx.examples.sums.demonstrations

algorithm:
  prompts_per_step: 16

optim:
  lr: 5.0e-5

run:
  steps: 20
  validate_every: 10

checkpoint:
  every: 10
  keep_top_k: 1
