# DiffuGRPO on 4x4 sudoku, in minutes on a CPU. First: +recipe=sudoku_sft
defaults:
  - override /algorithm: diffu_grpo
  - override /env: sudoku

model:
  name: runs/sudoku_sft/model

data:
  train: generated:rlx.examples.sudoku.grids
  validation: generated:rlx.examples.sudoku.grids

algorithm:
  prompts_per_step: 16
  group_size: 8

generation:
  max_new_tokens: 17

optim:
  lr: 2.0e-4

run:
  steps: 300
  validate_every: 50

checkpoint:
  every: 50
