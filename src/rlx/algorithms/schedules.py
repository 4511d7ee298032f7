"""The learning rate as a function of the update's number. Having no state, it cannot be restored wrongly."""

import math


def lr_factor(update: int, total: int, warmup: int, schedule: str, floor: float) -> float:
    """Return the learning rate of this update, counted from 0, as a fraction of the peak. It is never 0."""
    if update < warmup:
        return (update + 1) / warmup
    progress = (update - warmup) / (total - warmup)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return floor + (1 - floor) * decay
