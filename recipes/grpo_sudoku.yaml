# GRPO on generated 4x4 sudoku with a 0.5B model, sized for one GPU.
defaults:
  - override /env: sudoku
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: generated
  validation: generated
env:
  size: 4
algorithm:
  prompts_per_step: 16
generation:
  max_new_tokens: 128
optim:
  lr: 2.0e-6
run:
  steps: 200
