# CISPO: the clipped ratio only weighs the gradient, so no token loses its gradient to the clip.
defaults: [grpo, _self_]
loss: cispo
clip_low: 1.0
clip_high: 5.0
minibatches: 0  # as many as 4, since no clip acts in a batch's first optimizer step
