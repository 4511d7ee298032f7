# Dr. GRPO: no division by the group's deviation or by the answers' length, since both bias the gradient.
defaults: [grpo, _self_]
advantage_normalization: none
loss_normalization: constant
