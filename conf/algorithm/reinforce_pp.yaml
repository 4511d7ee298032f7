# REINFORCE++ with a group baseline: advantages whitened over the batch, and any KL taken from the reward.
defaults: [grpo, _self_]
advantage_normalization: batch
kl_in_reward: true
kl_estimator: k1
