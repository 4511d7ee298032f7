# DPO: a small model learns to prefer the right sum, in minutes on a CPU.
defaults:
  - override /algorithm: dpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: generated:rlx.examples.sums.pairs
  validation: generated:rlx.examples.sums.pairs

algorithm:
  prompts_per_step: 16
  sft_weight: 0.2

optim:
  lr: 1.0e-5

run:
  steps: 12
  validate_every: 0

checkpoint:
  every: 12
