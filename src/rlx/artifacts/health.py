"""Reads the metrics for signs that a run cannot learn, and says them in plain words."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from rlx.records import Metrics

WINDOW = 3  # steps; one bad batch means little


def symptoms(first: Metrics, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
    """A name and a message for each, from the first training step and the last few."""

    def mean(name: str) -> float:
        return fmean([row[name] for row in recent if name in row] or [0.0])

    if mean("train/groups_uniform") == 1 and not mean("train/grad_norm") and not mean("train/value_grad_norm"):
        if mean("train/groups_all_wrong") == 1:
            advice = "Every answer is wrong: read the rollouts, and check the reward, the prompt and the token limit."
        elif mean("train/groups_all_right") == 1:
            advice = "Every answer is right: the model needs harder tasks."
        else:
            advice = "Check that the reward depends on the answer, or raise generation.temperature."
        yield "uniform", f"The model cannot learn: all answers to a prompt get the same reward. {advice}"
    elif "train/lr" in first and not mean("train/lr"):
        yield "lr", "The model cannot learn: the learning rate is 0. Raise optim.lr."
    if mean("train/truncated") > 0.9:
        message = f"{mean('train/truncated'):.0%} of answers are truncated at a limit"
        if not mean("tokens/trained"):
            message = f"The model cannot learn: {message}, and algorithm.mask_truncated leaves those out"
        yield "truncated", f"{message}. Unless that is meant, raise generation.max_new_tokens or rollout.max_turns."
    if mean("train/entropy") < min(0.02, first.get("train/entropy", 0.0) / 10):
        yield "entropy", "Entropy has collapsed, so the model no longer explores. Lower optim.lr, or add a KL term."
    if (gap := mean("train/logprob_error")) > 0.1:
        yield "gap", f"Sampler and trainer differ by {gap:.2f} in log-probability. Try model.dtype=float32."
    if failed := sum(row.get("train/failed_episodes", 0) for row in recent):
        yield "failed", f"{failed:.0f} episodes failed. ledger.jsonl has the cause of each."
