"""The mathematics, as pure functions: reward shaping, advantages, losses and schedules."""
