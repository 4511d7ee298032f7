# A short warm start for a tiny masked model. First: python -m rlx.examples.sudoku models/sudoku
defaults:
  - override /algorithm: sft

model:
  name: models/sudoku
  masked: true

data:
  train: generated:rlx.examples.sudoku.grids
  validation: generated:rlx.examples.sudoku.grids

algorithm:
  prompts_per_step: 64

generation:
  max_new_tokens: 17

optim:
  lr: 1.0e-3
  warmup_steps: 20

run:
  dir: runs/sudoku_sft
  steps: 100
  validate_every: 50

checkpoint:
  every: 50
