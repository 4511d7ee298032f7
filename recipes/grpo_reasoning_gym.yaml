# A small model learns to reverse lists of words from reasoning-gym, in minutes on a CPU.
defaults:
  - override /env: reasoning_gym
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  datasets: [word_sequence_reversal]
  settings:
    word_sequence_reversal: {min_words: 2, max_words: 3}
  instruction: null
  worked_examples: 1
  partial_credit: false
data:
  system_prompt: Give only the answer.
algorithm:
  prompts_per_step: 8
  group_size: 8
generation:
  max_new_tokens: 12
optim:
  lr: 1.0e-5
run:
  steps: 24
  validate_every: 12
checkpoint:
  keep_top_k: 1
