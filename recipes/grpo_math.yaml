# GRPO on GSM8K with a 1.5B model, sized for one 80 GB GPU. Not yet run at this scale.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main
  validation_fraction: 0.03
  prompt_template: |-
    {prompt}
    Reason step by step, and put the final answer in \boxed{}.
algorithm:
  prompts_per_step: 32
  group_size: 8
generation:
  max_new_tokens: 512
  max_batch_size: 256
optim:
  lr: 2.0e-6
  warmup_steps: 10
run:
  steps: 200
