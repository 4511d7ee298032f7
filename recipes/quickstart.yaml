# A small model learns one-step word problems, in minutes on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: generated
  validation: generated
algorithm:
  prompts_per_step: 6
  group_size: 8
generation:
  max_new_tokens: 16
optim:
  lr: 1.0e-5
run:
  steps: 20
  validate_every: 10
checkpoint:
  keep_top_k: 1
