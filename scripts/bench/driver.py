"""What the driver alone costs: one large step, with an engine and a policy that cost nothing."""

import argparse
import contextlib
import io
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from rlx.__main__ import main as rlx
from rlx.generation.base import EngineCapabilities
from rlx.models.forest import grow_forest
from rlx.policy.base import RankInfo
from rlx.policy.packing import pack
from rlx.records import Batch, Completion, MicroBatching, Request, Scores

GROUP_SIZE = 8


class Free:
    """This is the base of the stand-ins. It answers every call that it does not define with nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


class Engine(Free):
    """This engine returns random tokens at once."""

    tokens = (
        np.random.default_rng(0).zipf(1.2, 10**6).astype(np.int32) % 40_000 + 100
    )  # with the frequencies of real text

    async def start(self) -> EngineCapabilities:
        return EngineCapabilities("none")

    async def generate(self, request: Request) -> Completion:
        length = request.sampling.max_new_tokens
        token_ids = self.tokens[request.seed % (len(self.tokens) - length) :][:length].copy()
        return Completion(token_ids, np.full(length, -1, np.float32), np.zeros(length, np.int32), "length")

    async def release(self, *_: Any) -> None:
        pass

    close = release


class Policy(Free):
    """This policy has no model."""

    async def start(self) -> RankInfo:
        return RankInfo(0, 1, 4096, True, MicroBatching(32768, 32768), can_retry=False, can_offload=False)

    async def accumulate(self, batch: Batch, _: Any) -> Scores:
        """Packs the batch as a rank would, and runs no model."""
        units = [[sequence.token_ids for sequence in sample.sequences] for sample in batch.samples]
        forests = (grow_forest([units[index][0] for index in indices]) for indices in pack(units, 32768, share=True))
        return Scores([sample.sampler_logprobs for sample in batch.samples], sum(map(len, forests)))

    async def step(self, lr: float) -> float:
        return 1.0

    def shareable_model(self) -> object:
        return self

    async def export(self, *_: Any) -> None:
        pass

    close = export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--trajectories", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=4000, help="sampled in each")
    options = parser.parse_args()
    prompts = options.trajectories // GROUP_SIZE
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.jsonl")
        data.write_text("".join(f'{{"prompt": "Tell me about the number {n}."}}\n' for n in range(prompts)))
        settings = [
            *(f"model.name={options.model}", f"data.train={data}", "env=function", "env.reward=workloads.reward"),
            *("policy._target_=__main__.Policy", "generation._target_=__main__.Engine", "cluster.gpus_per_node=0"),
            *(f"algorithm.prompts_per_step={prompts}", f"algorithm.group_size={GROUP_SIZE}", "checkpoint.every=0"),
            *(f"generation.max_new_tokens={options.tokens}", "run.steps=1", f"run.dir={folder}/run"),
        ]
        cpu_before = time.process_time()
        with mock.patch("sys.argv", ["rlx", *settings]), contextlib.redirect_stdout(io.StringIO()):
            rlx()
        cpu_seconds = time.process_time() - cpu_before
        step = json.loads(Path(folder, "run/metrics.jsonl").read_text())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    phases = f"{step['time/rollout']:.1f} s to trajectories, {step['time/train']:.1f} s to batches and saved rollouts"
    print(
        f"{options.trajectories} x {options.tokens} tokens: {step['time/step']:.1f} s ({phases}), peak {peak:.2f} GB. "
        f"With its start, the driver used {cpu_seconds:.1f} s of CPU time."
    )


if __name__ == "__main__":
    main()
