# pass@k and cons@k on AIME-style files (problem, answer), sized for one GPU. Name yours in data.validation.
defaults:
  - override /algorithm: eval

model:
  name: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
  max_seq_len: 32768

data:
  validation: HuggingFaceH4/aime_2024@train
  prompt_template: |-
    {prompt}

    Reason step by step, and put the final answer in \boxed{}.

algorithm:
  prompts_per_step: 8
  k: [1, 8, 16]

generation:
  max_new_tokens: 30000

validation:
  samples_per_prompt: 16
  temperature: 0.6
  top_p: 0.95
