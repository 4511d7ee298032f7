# A small reward model learns to tell right sums from wrong ones, in minutes on a CPU.
defaults:
  - override /algorithm: rm

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: generated:rlx.examples.sums.pairs
  validation: generated:rlx.examples.sums.pairs

algorithm:
  prompts_per_step: 16

optim:
  lr: 1.0e-4

run:
  steps: 24
  validate_every: 0

checkpoint:
  every: 24
