# DAPO: a higher upper clip, dynamic sampling, and a soft penalty near the length limit.
defaults: [grpo, _self_]
clip_high: 0.28
dual_clip: 10.0
dynamic_sampling: true
overlong_fraction: 0.2
reward_target_range: [-1.0, 1.0]
minibatches: 0  # as many as 4, since no clip acts in a batch's first optimizer step
