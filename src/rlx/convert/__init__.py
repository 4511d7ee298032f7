"""Turns a GRPO config of NeMo-RL, or of NeMo-Skills, into a recipe."""
