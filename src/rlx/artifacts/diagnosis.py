"""Puts a collapse in words: when it came, which key is the likely cause, and which checkpoint to go back to."""

import re
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from rlx.artifacts.collapse import Collapse, CollapseDetector
from rlx.artifacts.run_folder import RunFolder
from rlx.records import Metrics

_NOT_FINITE = re.compile(r"The (gradient norm is -?(?:nan|inf)|model's logits are not finite)")
_FIRST_UPDATES = 5


def collapse_of(folder: RunFolder, rows: Iterable[Metrics]) -> Collapse | None:
    """Return the collapse from which this run has not recovered, if there is one. `rows` are its metrics."""
    return collapse_behind(folder.manifest.get("error", ""), CollapseDetector(folder.rollouts, rows))


def collapse_behind(error: str, detector: CollapseDetector) -> Collapse | None:
    """Return the detector's collapse, or the one that shows in the error with which the run has stopped."""
    not_finite = _NOT_FINITE.search(error)
    return detector.diverged(f"the {not_finite[1]}") if not_finite else detector.collapse


def diagnosis(collapse: Collapse, folder: RunFolder) -> str:
    """Return three lines: what happened, the likely cause, and the last good checkpoint."""
    config = folder.saved_config
    return "\n".join(
        [
            f"The run collapsed at step {collapse.step}: {'; '.join(collapse.evidence)}.",
            f"Likely cause: {_likely_cause(collapse, config)}",
            _way_back(collapse, folder, config),
        ]
    )


def _likely_cause(collapse: Collapse, config: dict[str, Any]) -> str:
    """Only the steps before the collapse count, since a broken model makes all figures look bad."""

    def before(name: str) -> float:
        return fmean([row[name] for row in collapse.healthy_steps[-3:] if name in row] or [0.0])

    def setting(key: str) -> str:
        return f"{key}={config[key]:g}" if isinstance(config[key], float) else f"{key}={config[key]}"

    # A resume may have lowered the key since.
    lr = f"optim.lr={max([config['optim.lr'], *(row.get('train/lr', 0) for row in collapse.healthy_steps)]):g}"
    if "algorithm.kl_coef" not in config:
        clip = ", or set optim.max_grad_norm=1" if config["optim.max_grad_norm"] is None else ""
        return f"{lr} is too high. Lower it{clip}."
    if (gap := before("train/logprob_error")) > 0.05:
        problem = f"sampler and trainer already differed by {gap:.2g} in log-probability"
        if config["algorithm.importance_correction"] in ("auto", "none") and not any(
            "train/importance_out_of_bounds" in row for row in collapse.healthy_steps
        ):
            return f"{setting('algorithm.importance_correction')}, although {problem}. Set it to tis."
        return f"{setting('model.dtype')}, or the engine's precision: {problem}. Try model.dtype=float32."
    if collapse.step <= _FIRST_UPDATES:
        return f"{lr} is too high, since the first updates broke the model. Lower it."
    staleness = before("train/staleness_max")
    is_uncorrected = config["algorithm.importance_correction"] == "none"
    if staleness and is_uncorrected:
        return f"algorithm.importance_correction=none, with {setting('algorithm.max_staleness')}. Set it to tis."
    if staleness >= 4 or (staleness and before("train/importance_out_of_bounds") > 0.05):
        return f"{setting('algorithm.max_staleness')}: the answers were up to {staleness:.0f} steps old. Lower it."
    if (clipped := before("train/clip_fraction")) > 0.2:
        key = "algorithm.passes" if config["algorithm.passes"] > 1 else "algorithm.minibatches"
        return f"{setting(key)}: {clipped:.0%} of the tokens were clipped. Lower it, or {lr}."
    if config.get("algorithm.entropy_coef", 0) > 0 and any("entropy rose" in sign for sign in collapse.evidence):
        return f"{setting('algorithm.entropy_coef')}, since entropy ran away. Lower it."
    if not collapse.is_sudden and not config["algorithm.kl_coef"]:
        return f"algorithm.kl_coef=0, since the model drifted with nothing to hold it. Raise it, or lower {lr}."
    return f"{lr} is too high. Lower it."


def _way_back(collapse: Collapse, folder: RunFolder, config: dict[str, Any]) -> str:
    last = collapse.last_good_step
    if good := [step for step in folder.checkpoints.steps() if step <= last]:
        return f"Last good checkpoint: {folder.checkpoints.path(good[-1])}. Give it to a new run as model.name."
    every = config["checkpoint.every"]
    if 0 < every <= last:
        reason = f"those up to step {last} were deleted before the collapse showed. Raise checkpoint.keep_top_k"
    else:
        reason = "none was saved before the collapse" + (f" (checkpoint.every={every})" if last else "")
    return f"There is no good checkpoint: {reason}. Start a new run from model.name={config['model.name']}."
