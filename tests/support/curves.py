"""Seeded synthetic metrics of healthy and of collapsing runs. Run this module to count the false alarms and misses."""

import math
import sys
from functools import partial

import numpy as np

from rlx.artifacts.collapse import CollapseDetector


class Validations:
    """This stands in for a run's saved rollouts, with the rewards of each validation."""

    def __init__(self):
        self.rewards = {}

    def lines(self, step, *, validation=False):
        for task, reward in enumerate(self.rewards.get(step, ()) if validation else ()):
            messages = [{"role": "user", "content": str(task)}, {"role": "assistant", "content": ""}]
            yield {"task_id": task, "reward": float(reward), "messages": messages, "turns": 1, "answer": None}


def rl_run(seed, train, held_out=None, entropy=lambda t: 1.5 - 1.3 * t, truncated=lambda t: 0.1, steps=200):
    """Each function gives a true value from the share of the run that is done. Batches and validations are small."""
    rng, saved, rows = np.random.default_rng(seed), Validations(), []
    prompts, size, every = rng.choice([2, 6, 32]), rng.choice([8, 30, 128]), rng.choice([2, 10])
    for step in range(steps + 1):
        row, done = {"step": step}, step / steps
        if step:
            rate = min(max(train(done), 1e-6), 1 - 1e-6)
            row["train/reward"] = float(rng.binomial(8, rng.beta(rate, 1 - rate, prompts)).mean() / 8)
            row["train/entropy"] = entropy(done) * rng.lognormal(0, 0.4 / math.sqrt(prompts))
            row["train/truncated"] = rng.binomial(2 * prompts, truncated(done)) / (2 * prompts)
        if held_out and step % every == 0:
            saved.rewards[step] = rng.random(size) < held_out(done)
            row["val/reward"] = float(saved.rewards[step].mean())
        if len(row) > 1:
            rows.append(row)
    return saved, rows


def supervised_run(seed, train, held_out=None, steps=200):
    rng, rows = np.random.default_rng(seed), []
    batch = rng.choice([2, 8, 32])
    for step in range(steps + 1):
        row = {"step": step} | ({"train/loss": train(step / steps) * rng.gamma(batch) / batch} if step else {})
        row |= {"val/loss": held_out(step / steps)} if held_out and step % 10 == 0 else {}
        if len(row) > 1:
            rows.append(row)
    return Validations(), rows


def rising(t):
    return 0.1 + 0.6 * t


def harder(t):
    return 0.9 if t < 0.3 else 0.4 if t < 0.6 else 0.02


def learning(t):
    return 0.4 + 2 * math.exp(-8 * t)


def broken(healthy, value):
    return lambda t: healthy(t) if t < 0.7 else value


HEALTHY = {
    "rising": partial(rl_run, train=rising, held_out=rising),
    "flat": partial(rl_run, train=lambda t: 0.3, held_out=lambda t: 0.3),
    "sparse": partial(rl_run, train=lambda t: 0.03, held_out=lambda t: 0.03),
    "sparse, unvalidated": partial(rl_run, train=lambda t: 0.03),
    "curriculum": partial(rl_run, train=harder, held_out=rising, truncated=lambda t: 0.95 - harder(t)),
    "curriculum, unvalidated": partial(rl_run, train=harder, truncated=lambda t: 0.95 - harder(t)),
    "fading, unvalidated": partial(rl_run, train=lambda t: 0.9 * (1 - t)),
    "sft": partial(supervised_run, train=learning, held_out=learning),
    "sft, unvalidated": partial(supervised_run, train=learning),
    "overfitting": partial(supervised_run, train=lambda t: 1.5 * (1.01 - t), held_out=lambda t: 1 + 6 * (t - 0.3) ** 2),
    "dpo": partial(supervised_run, train=lambda t: 0.69 - 0.5 * t, held_out=lambda t: 0.69 - 0.2 * t),
}
COLLAPSING = {
    "noise": partial(rl_run, train=broken(rising, 0), entropy=broken(lambda t: 0.8, 4)),
    "repetition": partial(rl_run, train=broken(rising, 0), entropy=broken(lambda t: 0.8, 0.05)),
    "validation alone": partial(rl_run, train=rising, held_out=broken(rising, 0)),
    "sft": partial(supervised_run, train=broken(learning, 6), held_out=broken(learning, 6)),
}


def first_alarm(saved, rows):
    """The step at which the console would speak, or None."""
    detector = CollapseDetector(saved)
    return next((row["step"] for row in rows if detector.add(row) or detector.collapse), None)


if __name__ == "__main__":
    for kind, runs in (("healthy", HEALTHY), ("collapsing", COLLAPSING)):
        for name, run in runs.items():
            alarms = [first_alarm(*run(seed)) for seed in range(int(sys.argv[1]))]
            print(f"{kind}, {name}: {sum(step is not None for step in alarms)} of {len(alarms)}", flush=True)
