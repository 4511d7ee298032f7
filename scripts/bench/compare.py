"""rlx beside TRL's GRPOTrainer, in alternation: tokens a second, and the time until the quickstart has learnt."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import random_model
import yaml
from limit import matrix_rate, needed_operations
from trainers import Command, Run, measure, rlx, trl
from workloads import GROUP_SIZE, LR, WORKLOADS, Workload, load_gsm8k, rows

from rlx.config.recipes import recipe_files
from rlx.config.sections import ModelConfig
from rlx.envs.word_problems import after_worked_example, word_problems
from rlx.models.download import fetch

GAIN = 0.3
VALIDATE_EVERY = 5
MAX_STEPS = 40
LONG_SEQUENCE, LONG_SEQUENCES_PER_STEP = 16_384, 4


def write(path: Path, lines: Iterable[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def speed(name: str, workload: Workload, model: str, data: Path, steps: int, pairs: int) -> None:
    """TRL has no turns, so a workload with several is set against rlx with its sharing off."""
    rate = matrix_rate()
    sizes = [f"algorithm.prompts_per_step={workload.prompts_per_step}", f"algorithm.group_size={GROUP_SIZE}"]
    sizes += [f"generation.max_new_tokens={workload.new_tokens}", f"optim.lr={LR}", f"run.steps={steps}"]
    ours = [f"model.name={model}", f"data.train={data}", "data.shuffle=false", *sizes, "policy.workers=1"]
    ours += [f"generation.max_batch_size={workload.prompts_per_step * GROUP_SIZE}"]  # TRL samples all at once too
    ours += ["env._target_=workloads.Conversation", f"env.turns={workload.turns}"]
    same = {"model": model, "data": data, "steps": steps, "lr": LR, "new_tokens": workload.new_tokens}
    others: dict[str, Command] = {
        f"TRL, micro-batch {size}": trl(**same, prompts_per_step=workload.prompts_per_step, micro_batch=size)
        for size in workload.trl_micro_batches
    } or {"rlx, no sharing": rlx(*ours, "policy.share_prefixes=false", "generation.max_cached_tokens=0")}

    def show(who: str, run: Run, note: str = "") -> Run:
        sampling = run.total("time/rollout") / run.total("time/step")
        figures = (
            f"{run.speed:7.1f} tokens/s  {sampling:4.0%} sampling {1 - sampling:4.0%} training  {run.peak_gb:4.1f} GB"
        )
        print(f"{name:<12} {who:<20} {figures}  {note}", flush=True)
        return run

    rival, *smaller_rivals = others
    ratios = []
    for _ in range(pairs):
        run = measure(rlx(*ours))
        share = needed_operations(model, run) / run.total("time/step") / rate
        alone = run.total("tokens/trained") / run.total("time/train")
        show("rlx", run, f"{share:.0%} of {rate / 1e9:.0f} GFLOP/s; the trainer alone {alone:.0f} tokens/s")
        ratios.append(run.speed / show(rival, measure(others[rival])).speed)
    for who in smaller_rivals:
        show(who, measure(others[who]))
    print(
        f"{name:<12} rlx is {median(ratios):.2f} times as fast (median of {[round(r, 2) for r in ratios]})", flush=True
    )


def trainer_alone(model: str, folder: Path, steps: int) -> None:
    """Long sequences that share nothing, with recomputation, which is how prime-rl measures its trainer."""
    lines = (
        {"prompt": random_model.text(8, -1 - index), "completion": random_model.text(LONG_SEQUENCE - 12, index)}
        for index in range(LONG_SEQUENCES_PER_STEP * steps)
    )
    sizes = [f"algorithm.prompts_per_step={LONG_SEQUENCES_PER_STEP}", f"policy.micro_batch_tokens={LONG_SEQUENCE}"]
    settings = ["algorithm=sft", "policy.activation_checkpointing=true", "policy.workers=1", f"run.steps={steps}"]
    run = measure(rlx(f"model.name={model}", f"data.train={write(folder / 'trainer.jsonl', lines)}", *sizes, *settings))
    rate = run.total("tokens/trained") / run.total("time/train")
    print(
        f"trainer rlx {rate:.0f} tokens/s on sequences of {LONG_SEQUENCE:,} tokens  {run.peak_gb:4.1f} GB", flush=True
    )


def time_to_reward(model: str, folder: Path, pairs: int) -> None:
    """From the start of the process until a validation shows the gain. Each pair has a seed of its own."""
    recipe = yaml.safe_load(recipe_files()["quickstart"].read_text())
    data, validation = (
        write(folder / f"{split}.jsonl", map(after_worked_example, word_problems(split)))
        for split in ("train", "validation")
    )
    same = {"model": model, "data": data, "validation": validation, "lr": recipe["optim"]["lr"], "micro_batch": 16}
    same |= {
        "prompts_per_step": recipe["algorithm"]["prompts_per_step"],
        "new_tokens": recipe["generation"]["max_new_tokens"],
    }

    def learnt(metrics: list[dict[str, float]]) -> bool:
        return any(row.get("val/reward", 0) - metrics[0]["val/reward"] >= GAIN for row in metrics)

    ratios = []
    for seed in range(pairs):
        length = [f"run.steps={MAX_STEPS}", f"run.validate_every={VALIDATE_EVERY}", f"run.seed={seed}"]
        runs = {
            "rlx": measure(rlx("+recipe=quickstart", f"model.name={model}", "policy.workers=1", *length), learnt),
            "TRL": measure(trl(**same, steps=MAX_STEPS, validate_every=VALIDATE_EVERY, gain=GAIN, seed=seed)),
        }
        for who, run in runs.items():
            outcome = f"gained {GAIN}" if learnt(run.rows) else f"had not gained {GAIN}"
            print(f"reward {who} {outcome} after {run.rows[-1]['step']} steps and {run.seconds:.0f} s", flush=True)
        ratios.append(runs["TRL"].seconds / runs["rlx"].seconds)
    print(f"reward rlx is {median(ratios):.2f} times as soon (median of {[round(r, 2) for r in ratios]})", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["short", "long", "hybrid-short", "hybrid-long", "turns", "reward"]
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="a JSONL file of GSM8K rows, or a hub id")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-model", action="store_true", help="instead: Qwen3-0.6B's shape, on random text")
    parser.add_argument("--layers", type=int, default=28, help="of the random model")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "reward", "trainer"], default=usual)
    parser.add_argument("--steps", type=int, default=3, help="in each run; the first is not timed")
    parser.add_argument("--pairs", type=int, default=3, help="runs of each trainer on each workload")
    parser.add_argument("--scale", type=int, default=1, help="multiplies prompts and new tokens, for a GPU")
    options = parser.parse_args()
    if options.steps < 2 or min(options.pairs, options.scale, options.layers) < 1:
        parser.error("there must be at least 2 steps, 1 pair, 1 layer and a scale of 1")
    if "reward" in options.workloads and options.random_model:
        parser.error("a random model cannot learn the workload reward. Name the others in --workloads.")
    if "trainer" in options.workloads and not options.random_model:
        parser.error("the workload trainer is written in the random model's vocabulary. Add --random-model.")
    return options


def model_and_problems(options: argparse.Namespace, folder: Path) -> tuple[str, list[dict[str, str]]]:
    if options.random_model:
        return random_model.write_model(folder / "model", layers=options.layers), random_model.problems(1000)
    try:
        gsm8k = load_gsm8k(options.gsm8k) if options.workloads != ["reward"] else []
    except OSError as error:
        sys.exit(f"{options.gsm8k} is not a file, and the hub did not supply it ({error}). Give GSM8K=FILE.")
    return str(Path(fetch(ModelConfig(options.model)).name).resolve()), gsm8k


def main() -> None:
    options = parse()
    with tempfile.TemporaryDirectory() as folder:
        model, problems = model_and_problems(options, Path(folder))
        for name in options.workloads:
            if name == "reward":
                time_to_reward(model, Path(folder), options.pairs)
            elif name == "trainer":
                trainer_alone(model, Path(folder), options.steps)
            else:
                workload = WORKLOADS[name].scaled(options.scale)
                data = write(Path(folder, f"{name}.jsonl"), rows(workload, problems))
                trained = random_model.write_hybrid(Path(folder, "hybrid"), model) if workload.hybrid else model
                speed(name, workload, trained, data, options.steps, options.pairs)


if __name__ == "__main__":
    main()
