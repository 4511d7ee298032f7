"""The parts of a reward beside the environment's own: functions, reward models and judges."""
