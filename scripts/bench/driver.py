"""What the driver costs for one large multi-turn step, on a real Ray with an engine and ranks that cost nothing.

scripts/offline .venv/bin/python -m scripts.bench.driver --episodes 4096 --ranks 32

Its CPU time counts all threads, from the start of the step until the run has saved its rollouts, written its report
and stopped. Its memory is the peak of the whole process, with the pages of the object store that it has touched.
"""

import argparse
import contextlib
import io
import json
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from rlx.__main__ import main as rlx
from rlx.cluster import placement
from rlx.cluster.ray import client
from rlx.trainers import rl
from scripts.bench.free_parts import ANSWER_TOKENS

GROUP_SIZE = 8
PARTS = "scripts.bench.free_parts"

at_step_start: dict[str, float] = {}
bytes_sent = Counter[str]()


async def measured_loop(rollouts: Any, learner: Any, engines: Any, run: Any) -> None:
    at_step_start.update(cpu_seconds=time.process_time(), memory=psutil.Process().memory_info().rss)
    bytes_sent.clear()
    await rl.train(rollouts, learner, engines, run)


def counting(pack: Any) -> Any:
    def pack_and_count(value: Any, description: str) -> Any:
        message = pack(value, description)
        bytes_sent["ranks" if "training rank" in description else "others"] += message.size
        return message

    return pack_and_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--episodes", type=int, default=4096)
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=32, help="which all work on one data-parallel part")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    prompts = options.episodes // GROUP_SIZE
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.jsonl")
        data.write_text("".join(f'{{"prompt": "Repair test number {n}.", "n": {n}}}\n' for n in range(prompts)))
        settings = [
            *(f"model.name={options.model}", f"data.train={data}", f"run.dir={folder}/run", "run.steps=1"),
            *(f"env._target_={PARTS}.Observations", f"env.turns={options.turns}", f"rollout.workers={options.workers}"),
            *(f"policy._target_={PARTS}.Policy", f"policy.workers={options.ranks}", "checkpoint.every=0"),
            *(f"generation._target_={PARTS}.Engine", f"generation.max_new_tokens={ANSWER_TOKENS}"),
            *(f"algorithm.prompts_per_step={prompts}", f"algorithm.group_size={GROUP_SIZE}"),
            *("algorithm._target_=__main__.measured_loop", "cluster=ray", "cluster.gpus_per_node=0"),
        ]
        with (
            mock.patch("sys.argv", ["rlx", *settings]),
            mock.patch.object(client, "pack", counting(client.pack)),
            mock.patch.object(placement, "_MAX_PROCESSES_PER_CORE", 1000),  # these ranks compute nothing
            contextlib.redirect_stdout(io.StringIO()),
        ):
            rlx()
        cpu_seconds = time.process_time() - at_step_start["cpu_seconds"]
        step = json.loads(Path(folder, "run/metrics.jsonl").read_text())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{options.episodes} episodes of {step['train/turns']:g} turns, {step['tokens/computed']:,} tokens, "
        f"{options.ranks} ranks: the driver used {cpu_seconds:.1f} s of CPU time and {peak / 1e9:.2f} GB, "
        f"{(peak - at_step_start['memory']) / 1e9:.2f} GB more than before the step. It sent "
        f"{bytes_sent['ranks'] / 1e6:.2f} MB to the ranks, and {bytes_sent['others'] / 1e6:.2f} MB to all others. "
        f"The step took {step['time/step']:.0f} s."
    )


if __name__ == "__main__":
    main()
