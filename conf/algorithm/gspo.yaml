# GSPO: one ratio for each sequence, the geometric mean over its tokens, with a narrow clip to match.
defaults: [grpo, _self_]
loss: gspo
loss_normalization: sequence
clip_low: 3.0e-4
clip_high: 4.0e-4
minibatches: 0  # as many as 4, since no clip acts in a batch's first optimizer step
