"""Reads the metrics for signs that a run cannot learn, and says them in plain words."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from rlx.records import Metrics

WINDOW = 3  # steps; one bad batch means little
APART_FROM_A_COLLAPSE = ("lr", "failed", "val failed", "val skipped")  # a broken model brings about all other symptoms


def symptoms(first: Metrics, recent: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
    """Yield a name and a message for each sign of trouble, judged from the first training step and the last few."""

    def mean(name: str) -> float:
        return fmean([row[name] for row in recent if name in row] or [0.0])

    has_other_signal = "train/value_loss" in first or "train/teacher_kl" in first
    if (uniform := mean("train/groups_uniform")) > 0.9 and not has_other_signal:
        if mean("train/groups_all_wrong") > 0.9:
            advice = "Every answer is wrong: read the rollouts, and check the reward, the prompt and the token limit."
        elif mean("train/groups_all_right") > 0.9:
            advice = "Every answer is right: the model needs harder tasks."
        else:
            advice = "Check that the reward depends on the answer, or raise generation.temperature."
        if uniform < 1:
            effect = "hardly learns: nearly all groups' answers"
        elif mean("train/grad_norm"):  # from a KL, an entropy bonus or a plug-in
            effect = "has no better and worse answers to learn from: all answers to a prompt"
        else:
            effect = "cannot learn: all answers to a prompt"
        yield "uniform", f"The model {effect} get the same reward. {advice}"
    elif "train/lr" in first and not mean("train/lr"):
        yield "lr", "The model cannot learn: the learning rate is 0. Raise optim.lr."
    are_all_dropped = mean("train/dropped_episodes") and not mean("tokens/trained")
    if are_all_dropped:
        cause = "algorithm.seq_logprob_error_threshold drops every episode"
        yield "dropped", f"The model cannot learn: {cause}. Raise it, or try model.dtype=float32."
    if mean("train/truncated") > 0.5:
        message = f"{mean('train/truncated'):.0%} of answers are truncated at a limit"
        if not mean("tokens/trained") and not are_all_dropped:
            message = f"The model cannot learn: {message}, and algorithm.mask_truncated leaves those out"
        yield "truncated", f"{message}. Unless that is meant, raise generation.max_new_tokens or rollout.max_turns."
    if mean("train/entropy") < min(0.02, first.get("train/entropy", 0.0) / 10):
        yield "entropy", "Entropy has collapsed, so the model no longer explores. Lower optim.lr, or add a KL term."
    if (gap := mean("train/logprob_error")) > 0.1:
        yield "gap", f"Sampler and trainer differ by {gap:.2f} in log-probability. Try model.dtype=float32."
    elif gap > max(0.01, 3 * (start := first.get("train/logprob_error", gap))):
        advice = "Lower optim.lr, and check the engine's precision and cache."
        yield "growing", f"The gap between sampler and trainer has grown from {start:.2g} to {gap:.2g}. {advice}"
    if (idle := mean("time/trainer_idle_share")) > 0.8 and mean("time/step") > 1:
        if mean("time/engine_idle_share") > 0.5:
            advice = "So are the engines, so the environment is slow: give it more workers, or raise"
        else:
            advice = "It waits for the engines: raise generation.max_batch_size, generation.replicas or"
        yield "idle", f"The trainer is idle {idle:.0%} of the time. {advice} algorithm.max_staleness."
    if failed := sum(row.get("train/failed_episodes", 0) for row in recent):
        yield "failed", f"{failed:.0f} episodes failed. ledger.jsonl has the cause of each."
    if failed := max(row.get("val/failed_episodes", 0) for row in recent):
        yield "val failed", f"{failed:.0f} episodes of a validation failed. Compare val/reward with val/reward_floor."
    if skipped := max(row.get("val/skipped_prompts", 0) for row in recent):
        advice = "Compare val/reward with val/reward_floor."
        yield "val skipped", f"{skipped:.0f} prompts of a validation were skipped. {advice}"
