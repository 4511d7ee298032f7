"""This package has the reward manager and its graders: the user's functions, reward models and judges."""
