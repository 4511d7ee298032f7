# JustGRPO on 6x6 sudoku with LLaDA-8B, sized for eight 80 GB GPUs. Not yet run at this scale.
# LLaDA comes with its own code. If you trust that, add model.trust_remote_code=true.
defaults:
  - override /algorithm: just_grpo
  - override /env: sudoku

model:
  name: GSAI-ML/LLaDA-8B-Instruct
  mask_token: <|mdm_mask|>
  max_seq_len: 1024

env:
  size: 6
  puzzles: 2000

data:
  train: generated
  validation: generated

algorithm:
  prompts_per_step: 32
  group_size: 8
  train_fraction: 0.25

generation:
  order: left_to_right  # also under algorithm=eval
  max_new_tokens: 128
  block_size: 32

policy:
  activation_checkpointing: true

optim:
  lr: 2.0e-6

run:
  steps: 200
