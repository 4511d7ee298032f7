"""Generated and trained tokens a second: rlx beside TRL's GRPOTrainer, in alternation, each in a fresh process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download
from workloads import GROUP_SIZE, LR, WORKLOADS, load_gsm8k, rows

HERE = Path(__file__).parent


def command(trainer: str, name: str, model: str, data: Path, steps: int, output: Path) -> list[str]:
    if trainer == "TRL":
        return [sys.executable, "train_trl.py", name, model, str(data), str(steps), str(output)]
    settings = {
        "model.name": model,
        "data.train": data,
        "data.shuffle": False,
        "env": "function",
        "env.reward": "workloads.reward",
        "algorithm.prompts_per_step": WORKLOADS[name].prompts_per_step,
        "algorithm.group_size": GROUP_SIZE,
        "generation.max_new_tokens": WORKLOADS[name].new_tokens,
        "optim.lr": LR,
        "checkpoint.every": 0,
        "run.steps": steps,
        "run.dir": output,
    }
    return [sys.executable, "-m", "rlx", *(f"{key}={value}" for key, value in settings.items())]


def measure(trainer: str, name: str, model: str, data: Path, steps: int) -> tuple[float, float]:
    """Tokens a second over all steps but the first, and the peak resident memory in GB."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        output = Path(folder, "run")
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        arguments = command(trainer, name, model, data, steps, output)
        process = subprocess.Popen(arguments, cwd=HERE, env=environment, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit(f"{trainer} failed on {name}:\n{Path(log.name).read_text()}")
        timed = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()][1:]
    speed = sum(step["tokens/generated"] for step in timed) / sum(step["time/step"] for step in timed)
    return speed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a JSONL file of GSM8K rows, or a hub id")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="in each run; the first is not timed")
    parser.add_argument("--pairs", type=int, default=1, help="runs of each trainer on each workload")
    options = parser.parse_args()
    if options.steps < 2 or options.pairs < 1:
        parser.error("there must be at least 2 steps and 1 pair")
    try:
        gsm8k = load_gsm8k(options.gsm8k)
    except OSError as error:
        parser.error(f"{options.gsm8k} is not a file, and the hub did not supply it ({error}). Give GSM8K=FILE.")
    local = Path(options.model)
    wanted = ["*.json", "*.safetensors", "*.txt", "*.jinja"]
    model = str(local.resolve()) if local.is_dir() else snapshot_download(options.model, allow_patterns=wanted)

    for name in options.workloads:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as data:
            data.writelines(json.dumps(row) + "\n" for row in rows(WORKLOADS[name], gsm8k))
            data.flush()
            ratios = []
            for pair in range(1, options.pairs + 1):
                found = {who: measure(who, name, model, Path(data.name), options.steps) for who in ("rlx", "TRL")}
                ratios.append(found["rlx"][0] / found["TRL"][0])
                figures = (f"{who} {speed:6.1f} tokens/s {memory:4.1f} GB" for who, (speed, memory) in found.items())
                print(f"{name:<5} pair {pair}", *figures, f"{ratios[-1]:.2f}x", sep="   ", flush=True)
        print(f"{name:<5} rlx is {median(ratios):.2f} times as fast as TRL (median)", flush=True)


if __name__ == "__main__":
    main()
