"""This package turns a GRPO config of NeMo-RL, or of NeMo-Skills, into a recipe."""
