# A small model learns to look answers up through a tool, in minutes on a CPU.
defaults:
  - override /env: tools
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  python_tool: false
  tools: [rlx.examples.lookup.room]
data:
  train: generated:rlx.examples.lookup.tasks
  validation: generated:rlx.examples.lookup.tasks
algorithm:
  prompts_per_step: 6
  group_size: 8
generation:
  max_new_tokens: 32
rollout:
  max_turns: 2
optim:
  lr: 5.0e-6
run:
  steps: 12
  validate_every: 6
checkpoint:
  every: 6
  keep_top_k: 1
