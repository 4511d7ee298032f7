# JustGRPO on 4x4 sudoku, in minutes on a CPU. First: +recipe=sudoku_sft
defaults:
  - override /algorithm: just_grpo
  - override /env: sudoku

model:
  name: runs/sudoku_sft/model

data:
  train: generated:rlx.examples.sudoku.grids
  validation: generated:rlx.examples.sudoku.grids

algorithm:
  prompts_per_step: 32
  group_size: 8

generation:
  order: left_to_right  # also under algorithm=eval
  max_new_tokens: 17
  steps_per_block: 2  # few passes, for speed
  temperature: 0.5
  max_batch_size: 256

optim:
  lr: 7.0e-5
  warmup_steps: 5

run:
  steps: 250
  validate_every: 50

checkpoint:
  every: 50
