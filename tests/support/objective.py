"""The objective written out token by token, with nothing from rlx."""

import math

import torch


def plain_loss(rows, *, kind="clipped", normalization="token", max_new_tokens=None, **settings):
    """Each row holds, for one sequence: current, old, sampler and reference log-probabilities, and advantages."""
    low, high = 1 - settings.get("clip_low", 0.2), 1 + settings.get("clip_high", 0.2)
    sums = []
    for current, old, sampler, reference, advantages in rows:
        total = 0
        for t, advantage in enumerate(advantages):
            ratio = ((current - old).mean() if kind == "gspo" else current[t] - old[t]).exp()
            if kind == "reinforce":
                loss = -advantage * current[t]
            elif kind == "cispo":
                loss = -advantage * min(max(ratio.item(), low), high) * current[t]
            else:
                loss = max(-advantage * ratio, -advantage * ratio.clamp(low, high))
                if advantage < 0 and settings.get("dual_clip"):
                    loss = min(loss, -advantage * settings["dual_clip"])
            total = total + loss * _weight(old - sampler, t, kind, settings)
            if settings.get("kl_coef"):
                d = reference[t] - current[t]
                kl = {"k1": -d, "k2": d**2 / 2, "k3": d.exp() - 1 - d}[settings.get("kl_estimator", "k3")]
                total = total + settings["kl_coef"] * (kl * torch.exp(current[t] - current[t].item())).clamp(-10, 10)
        sums.append(total / len(current) if normalization == "sequence" else total)
    count = {"token": sum(len(row[0]) for row in rows), "sequence": len(rows)}.get(normalization)
    return sum(sums) / (count or len(rows) * max_new_tokens)


def _weight(gap, t, kind, settings):
    weight = math.exp(gap.sum() if kind == "gspo" else gap[t])
    low, high = settings.get("importance_bounds", (0, 2))
    return {
        "none": 1,
        "tis": min(max(weight, low), high),
        "icepop": weight * (low <= weight <= high),
        "sequence_mask": weight * (low <= math.exp(gap.mean()) <= high),
    }[settings.get("correction", "none")]
