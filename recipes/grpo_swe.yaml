# Small repairs through a sandboxed shell, with a 1.5B model, sized for one GPU. Needs bubblewrap.
defaults:
  - override /env: swe
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  max_seq_len: 8192
data:
  train: generated:rlx.examples.swe.tasks
  validation: generated:rlx.examples.swe.tasks
algorithm:
  prompts_per_step: 4
  group_size: 8
generation:
  max_new_tokens: 256
rollout:
  max_turns: 12
optim:
  lr: 2.0e-6
run:
  steps: 30
