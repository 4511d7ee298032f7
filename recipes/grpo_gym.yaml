# Two NeMo Gym environments, a tool task and maths, with a small model on a CPU. Run `make gym` first.
defaults:
  - override /env: gym
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  configs:
    - resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml
    - resources_servers/math_with_judge/configs/math_with_judge.yaml
data:
  train: generated:rlx.examples.gym.tasks
  validation: generated:rlx.examples.gym.tasks
algorithm:
  prompts_per_step: 4
  group_size: 8
generation:
  max_new_tokens: 40
rollout:
  max_turns: 4
validation:
  max_prompts: 32
optim:
  lr: 1.0e-5
run:
  steps: 20
