# On-policy distillation from a 360M model into a 135M one, in minutes on a CPU.
defaults:
  - override /algorithm: distill

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: generated
  validation: generated

algorithm:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  top_k: 32
  prompts_per_step: 16

generation:
  max_new_tokens: 24

validation:
  max_prompts: 48

optim:
  lr: 3.0e-5

run:
  steps: 12
  validate_every: 0

checkpoint:
  every: 12
