"""The learning rate as a function of the update's number. Having no state, it cannot be restored wrongly."""

import math


def lr_factor(update: int, total: int, warmup: int, schedule: str, floor: float) -> float:
    """The share of the peak rate for this update, counted from 0. No update has a rate of 0."""
    if update < warmup:
        return (update + 1) / warmup
    progress = (update - warmup) / (total - warmup)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return floor + (1 - floor) * decay
