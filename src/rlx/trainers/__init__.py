"""The training loops, and the learner that makes an RL step's update."""
