# Asynchronous GRPO: sampling runs a step ahead of training, with truncated importance weights for the lag.
defaults: [grpo, _self_]
max_staleness: 1
