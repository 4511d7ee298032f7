"""Times the weight sync against a bare broadcast, and measures a delta after a real optimizer step.

    scripts/offline .venv/bin/python -m scripts.bench.weight_sync speed [--dtype bfloat16] [--gigabytes 1]
    scripts/offline .venv/bin/python -m scripts.bench.weight_sync delta [--model NAME] [--lr 1e-6]

Both run `policy=fsdp` and the embedded engine in a process each, with one thread each, over gloo on loopback.
"""

import argparse
import asyncio
import hashlib
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from rlx.cluster.nodes import LOOPBACK, LocalNode, Machine
from rlx.config.build import build
from rlx.config.engines import GenerationConfig
from rlx.config.layout import Device, Layout
from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.generation.pool import EnginePool
from rlx.generation.torch.engine import TorchEngine
from rlx.generation.weight_sync import WeightSync
from rlx.models import pretrained
from rlx.policy import rendezvous
from rlx.policy.client import PolicyClient
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import Handle
from rlx.records import Batch, Request, Sampling, TokenSequence, TrainingSample

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTIONS = ("Why is the sky blue?", "Write a line about winter.", "What is 17 + 26?", "Name three rivers.")
_GROUP_SIZE, _ANSWER_TOKENS = 4, 16  # few, since a CPU without bfloat16 instructions trains on 3 tokens a second
_STALL_SECONDS = 600


class BareBroadcast:
    """This gives a process a gloo group of its own and one buffer, which owe nothing to rlx's transports."""

    def bare_listen(self) -> int:
        self._bare_store = rendezvous.open_store(LOOPBACK)
        return self._bare_store.port

    def bare_join(self, port: int, member: int, nbytes: int) -> None:
        self._bare_group = dist.ProcessGroupGloo(rendezvous.join_store(LOOPBACK, port), member, 2, rendezvous.PATIENCE)
        self._bare_buffer = torch.ones(nbytes, dtype=torch.uint8)

    def bare_broadcast(self) -> None:
        self._bare_group.broadcast(self._bare_buffer, 0).wait()  # type: ignore[attr-defined]


class Rank(TrainingWorker, BareBroadcast):
    def hashes(self) -> dict[str, str]:
        """Hash the master weights, rounded to bfloat16 here and not by the sync's code."""
        policy: Any = self._policies[0]
        return {name: _hash(tensor.bfloat16()) for name, tensor in policy.model.module.named_parameters()}


class Engine(TorchEngine, BareBroadcast):
    def hashes(self) -> dict[str, str]:
        assert self.model is not None
        return {name: _hash(tensor) for name, tensor in self.model.module.named_parameters()}


@dataclass(frozen=True)
class Pair:
    """This is a policy and an engine, each in its process."""

    policy: PolicyClient
    rank: Handle
    engine: Handle
    pool: EnginePool
    weight_sync: WeightSync

    async def sync(self) -> tuple[float, int]:
        """Return the seconds and the bytes of a whole sync, with the engine's pause."""
        start, sent_before = time.perf_counter(), self.weight_sync.bytes_sent
        await self.pool.update(self.pool.version + 1, self.weight_sync.send)
        return time.perf_counter() - start, self.weight_sync.bytes_sent - sent_before


@asynccontextmanager
async def started(model: ModelConfig, transport: str, bucket_mb: float | None) -> AsyncIterator[Pair]:
    node, place = LocalNode(Machine.here(LOOPBACK, [])), Device(0, None)
    async with AsyncExitStack() as cleanup:
        ranks = WorkerGroup()
        cleanup.push_async_callback(ranks.close)
        rank = await node.start("rank", partial(Rank, 0, 1, "cpu"), stall_timeout=_STALL_SECONDS)
        ranks.handles[0] = rank
        backend = partial(build, PolicyConfig(), model=model, optim=OptimConfig(), seed=0, device="cpu")
        policy = await PolicyClient.start(ranks, backend)
        new_engine = partial(Engine, GenerationConfig(), model=model, device="cpu", shared=None)
        engine = await node.start("engine", new_engine, stall_timeout=_STALL_SECONDS)
        pool = EnginePool([partial(asyncio.sleep, 0, engine)], max_restarts=0, affinity=_GROUP_SIZE)
        cleanup.push_async_callback(pool.close)
        layout = Layout([place], [[place]], colocated=False)
        yield Pair(
            policy, rank, engine, pool, WeightSync(policy, layout, await pool.start(), transport, Path(), bucket_mb)
        )


async def speed(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _save_random_model(folder, arguments)
        model = ModelConfig(name=folder, tokenizer=arguments.model, dtype=arguments.dtype)
        async with started(model, "collective", arguments.bucket_mb) as pair:
            first, nbytes = await pair.sync()
            port = await pair.rank.call("bare_listen")
            ends = (pair.rank, pair.engine)
            await asyncio.gather(*(end.call("bare_join", port, member, nbytes) for member, end in enumerate(ends)))
            bare, synced = [], []
            for _ in range(arguments.repeats):  # in turns, so that both meet the same noise
                start = time.perf_counter()
                await asyncio.gather(*(end.call("bare_broadcast") for end in ends))
                bare.append(time.perf_counter() - start)
                synced.append((await pair.sync())[0])
    print(f"{nbytes / 1e9:.2f} GB in {arguments.dtype}; the first sync, which forms the group, took {first:.2f} s")
    for name, seconds in (("bare broadcast", bare), ("weight sync", synced)):
        print(f"{name:15} median {statistics.median(seconds):.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}")
    print(f"ratio of the medians: {statistics.median(synced) / statistics.median(bare):.2f}")
    print(f"ratio of the fastest: {min(synced) / min(bare):.2f}")


async def delta(arguments: argparse.Namespace) -> None:
    model = ModelConfig(name=arguments.model, dtype="bfloat16")
    tokenizer = pretrained.load_tokenizer(model)
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = [np.array(tokenizer.encode(text, add_special_tokens=False), np.int32) for text in texts]
    async with started(model, "delta", arguments.bucket_mb) as pair:
        _, whole = await pair.sync()
        print(f"The first sync is dense: {whole / 1e6:.1f} MB")
        for step in range(1, arguments.steps + 1):
            samples = await _sample_group(pair.pool, prompts[(step - 1) % len(prompts)], step)
            await pair.policy.accumulate(Batch(samples), policy_gradient)
            await pair.policy.step(arguments.lr)
            seconds, nbytes = await pair.sync()
            expected, found = await pair.rank.call("hashes"), await pair.engine.call("hashes")
            equal = sum(found[name] == digest for name, digest in expected.items())
            print(
                f"step {step}: {nbytes / 1e6:.2f} MB, {nbytes / whole:.2%} of the whole, in {seconds:.2f} s; "
                f"{equal} of {len(found)} tensors have the policy's SHA-256",
                flush=True,
            )
            if found != expected:
                raise SystemExit("The delta was not exact.")


async def _sample_group(pool: EnginePool, prompt: np.ndarray, step: int) -> list[TrainingSample]:
    """Sample a group, and give each answer the advantage of GRPO for a random reward."""
    seeds = range(step * _GROUP_SIZE, (step + 1) * _GROUP_SIZE)
    group = await asyncio.gather(*(pool.generate(Request(prompt, Sampling(_ANSWER_TOKENS), seed)) for seed in seeds))
    rewards = np.random.default_rng(step).random(_GROUP_SIZE)
    samples = []
    for answer, advantage in zip(group, (rewards - rewards.mean()) / rewards.std(), strict=True):
        token_ids = np.concatenate([prompt, answer.token_ids])
        sequence = TokenSequence(token_ids, np.arange(len(token_ids)) >= len(prompt))
        samples.append(TrainingSample([sequence], np.full(len(answer.token_ids), advantage, np.float32)))
    return samples


def policy_gradient(logprobs: Sequence[Tensor], samples: Sequence[TrainingSample]) -> tuple[Tensor, dict[str, Tensor]]:
    terms = [
        -(values * torch.tensor(sample.advantages)).sum() for values, sample in zip(logprobs, samples, strict=True)
    ]
    return torch.stack(terms).sum() / (_GROUP_SIZE * _ANSWER_TOKENS), {}


def _save_random_model(folder: str, arguments: argparse.Namespace) -> None:
    """Save a Llama with the widths of Qwen3-0.6B, and as many layers as give the size."""
    dtype = getattr(torch, arguments.dtype)
    vocabulary, hidden, units = 49152, 1024, 3072
    per_layer = 3 * hidden * (hidden + units)
    layers = max(round((arguments.gigabytes * 1e9 / dtype.itemsize - vocabulary * hidden) / per_layer), 1)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=units,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy().data).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("speed", "delta"))
    parser.add_argument("--model", default=_MODEL, help="the model of `delta`, and the tokenizer of `speed`")
    parser.add_argument("--bucket-mb", type=float, help="as cluster.sync_bucket_mb")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"), help="for `speed`")
    parser.add_argument("--gigabytes", type=float, default=1.0, help="for `speed`")
    parser.add_argument("--repeats", type=int, default=15, help="for `speed`")
    parser.add_argument("--lr", type=float, default=1e-6, help="for `delta`")
    parser.add_argument("--steps", type=int, default=3, help="for `delta`")
    arguments = parser.parse_args()
    asyncio.run(speed(arguments) if arguments.measure == "speed" else delta(arguments))


if __name__ == "__main__":
    from scripts.bench import weight_sync  # the children could not find the classes of __main__

    weight_sync.main()
