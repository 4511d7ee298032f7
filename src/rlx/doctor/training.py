"""Trains a tiny model from scratch, through the command that users run."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

from rlx.artifacts.run_folder import RunFolder
from rlx.doctor.finding import REPORT_IT, Finding
from rlx.doctor.toy import write_model

_STEPS = 25
_GAIN = 0.3  # by which the reward must rise


def training(device: str) -> Finding:
    """Checks that the reward rises. The run itself stops if sampler and trainer disagree."""
    model = write_model(Path("model"), large_biases=True)
    overrides = {
        "model.name": model,
        "model.tokenizer": f"{model}/tokenizer",
        "data.train": "generated:rlx.doctor.toy.tasks",
        "env": "function",
        "env.reward": "rlx.doctor.toy.vowel_share",
        "algorithm.prompts_per_step": 6,
        "generation.max_new_tokens": 16,
        "optim.lr": 3e-4,
        "run.steps": _STEPS,
        "run.dir": "run",
        "cluster.gpus_per_node": int(device == "cuda"),
    }
    command = [sys.executable, "-m", "rlx", *(f"{key}={value}" for key, value in overrides.items())]
    run = RunFolder(Path("run"))
    if status := subprocess.run(command, check=False).returncode:
        return Finding("failed", f"the run failed: {run.manifest.get('error', f'status {status}')}", REPORT_IT)
    rows = [row for row in run.metrics if row["step"]]
    figures = {
        "first_reward": rows[0]["train/reward"],
        "last_reward": fmean(row["train/reward"] for row in rows[-3:]),
        "sampler_gap": max(row["train/logprob_error"] for row in rows),
        "tokens_per_second": median(row["tokens/generated"] / row["time/step"] for row in rows),
    }
    summary = (
        "reward {first_reward:.2f} to {last_reward:.2f}, sampler gap at most {sampler_gap:.1e}, "
        "{tokens_per_second:,.0f} tokens a second"
    ).format(**figures)
    if figures["last_reward"] < figures["first_reward"] + _GAIN:
        return Finding("failed", f"{summary}; it should gain {_GAIN} in {_STEPS} steps", REPORT_IT, figures)
    return Finding("ok", summary, details=figures)
