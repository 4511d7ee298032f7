"""Any engine in a process of its own, beside policies that can send it their weights."""

import asyncio
import os
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from rlx.cluster.nodes import LOOPBACK, LocalNode, Machine
from rlx.cluster.spanning import EnginePart, SpanningHandle
from rlx.config.build import build
from rlx.config.build import factory as engine_factory
from rlx.config.layout import Device, Layout
from rlx.config.policies import PolicyConfig
from rlx.config.schema import GROUPS
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.errors import UserError
from rlx.generation.base import DeviceSharing
from rlx.generation.interpreter import engine_python
from rlx.generation.pool import EnginePool
from rlx.generation.weight_sync import WeightSync
from rlx.policy.client import PolicyClient
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import InProcessHandle
from rlx.records import Request, Sampling
from tests.support.forests import random_sequences
from tests.support.gpus import visible_gpus
from tests.support.models import plain_logprobs
from tests.support.runs import ROOT

PROMPT = np.arange(4, 34, dtype=np.int32)
# The smallest that the engines' kernels take.
SIZES = {
    "hidden_size": 128,
    "head_dim": 64,
    "intermediate_size": 128,
    "max_position_embeddings": 2048,
    "initializer_range": 0.07,
}
DOUBLES = os.pathsep.join(str(ROOT / folder) for folder in ("src", ".", "tests/doubles"))  # as a PYTHONPATH
PRETENDED_GPUS = ["5", "3"]  # of the double, in no order and not from 0, as a scheduler may give them


def gap(model, request, completion):
    token_ids = np.concatenate([request.prompt_ids, completion.token_ids])
    with torch.no_grad():
        mask = np.arange(len(token_ids)) >= len(request.prompt_ids)
        expected = plain_logprobs(model, token_ids, mask, request.sampling.temperature or 1.0)
    return np.abs(expected.numpy() - completion.logprobs)


def mixed_requests():
    """Groups of unequal size, with prompts and answers of unequal length."""
    rng = np.random.default_rng(0)
    prompts = [prompt for prompt in random_sequences(rng, 6) for _ in range(rng.integers(1, 5))]
    settings = [Sampling(int(rng.integers(1, 30)), float(rng.choice([0, 0.6, 1]))) for _ in prompts]
    return [Request(*pair, seed) for seed, pair in enumerate(zip(prompts, settings, strict=True))]


def installed(config, device):
    """On a GPU, only the engines that are installed are tested. On a CPU, all are needed."""
    try:
        return engine_python(config, device)
    except UserError as error:
        if device == "cuda":
            pytest.skip(str(error))
        raise


def _start_spanning(node, nodes, factory, options):
    addresses = tuple(f"127.0.0.{2 + node_rank}" for node_rank in range(nodes))
    parts = []
    for node_rank in range(nodes):
        part = partial(factory, part=EnginePart(node_rank, addresses))
        parts.append(node.start("engine", part, **options | {"gpus": options["gpus"][node_rank:][:1]}))
    return SpanningHandle.start(parts)


class Rig:
    def __init__(self, name, folders, scratch, device="cpu", max_seq_len=None, route_layout=None, nodes=1, **settings):
        self._nodes = nodes  # that the engine spans, each with one worker if there are several
        self.config, self.device, self._scratch = GROUPS["generation"][name](**settings), device, scratch
        self._routes = {"route_layout": route_layout, "reports_routes": bool(route_layout)}
        if device == "cuda" and torch.cuda.device_count() < self.config.tensor_parallel:
            pytest.skip(f"needs {self.config.tensor_parallel} GPUs")
        self.is_double = name == "trtllm" and device == "cpu"
        self._python = sys.executable if self.is_double else installed(self.config, device)
        self._runner, self.version = asyncio.Runner(), 0
        dtype = "bfloat16" if device == "cuda" else "float32"
        self.tolerance = 1e-4 if dtype == "float32" else 0.1 if name == "torch" else 0.2
        self._models = [ModelConfig(name=folder, dtype=dtype, max_seq_len=max_seq_len) for folder in folders]
        try:
            self.run(self._start())
        except BaseException:
            self.close()
            raise

    def run(self, work):
        return self._runner.run(asyncio.wait_for(work, 280))

    async def generate(self, *requests):
        return await asyncio.gather(*map(self.engines.generate, requests))

    async def update(self, model, transport="shared"):
        """To the weights of this one of the folders."""
        await self.send(self.new_sync(model, transport))

    def new_sync(self, model, transport):
        return WeightSync(self._policies[model], self._layout, self._needs, transport, self._scratch, 0.05)

    async def send(self, sync):
        """Return the bytes that it took."""
        before = sync.bytes_sent
        self.version += 1
        await self.engines.update(self.version, sync.send)
        return sync.bytes_sent - before

    @contextmanager
    def changed(self, model, plain):
        """Negate a few columns of the keys' matrices, which engines fuse and split, in a policy and its plain twin."""

        @torch.no_grad()
        def negate(module):
            keys = [tensor[:, ::8] for name, tensor in module.named_parameters() if name.endswith("k_proj.weight")]
            return sum(columns.neg_().numel() for columns in keys)

        modules = [self._worker._policies[model].model.module, plain]
        values, _ = map(negate, modules)
        try:
            yield values * (2 if self.device == "cuda" else 4)
        finally:
            list(map(negate, modules))

    def close(self):
        self.run(self.engines.close())
        self.run(self._ranks.close())
        self._runner.close()

    async def _start(self):
        span, place = self.config.tensor_parallel, Device(0, None)
        self._layout, self._ranks = Layout([place], [[place] * span], True), WorkerGroup()
        gpus = PRETENDED_GPUS[:span] if self.is_double else visible_gpus()[:span] if self.device == "cuda" else []
        node = LocalNode(Machine.here(LOOPBACK, gpus))
        context = {"device": self.device, "shared": None, "sharing": DeviceSharing(True, True, 0.2)}
        factory = engine_factory(self.config, model=self._models[0], **self._routes, **context)
        options = {"stall_timeout": 120, "python": self._python, "gpus": range(len(gpus))}
        start = partial(node.start, "engine", factory, **options)
        if self._nodes > 1:
            start = partial(_start_spanning, node, self._nodes, factory, options)
        self.engines = EnginePool([start], max_restarts=1, affinity=1)
        with pytest.MonkeyPatch.context() as patch:
            if self._python:  # a virtualenv of its own, which is lent rlx
                patch.setenv("PYTHONPATH", str(ROOT / "tests/doubles") if self.is_double else "")
            patch.setenv("PMI_RANK", "0")  # as under srun
            self._needs = await self.engines.start()
        self._worker = TrainingWorker(0, 1, self.device)
        self._ranks.handles[0] = InProcessHandle("rank", self._worker)
        policy = partial(build, PolicyConfig(), optim=OptimConfig(), seed=0, device=self.device)
        self._policies = [await PolicyClient.start(self._ranks, partial(policy, model=model)) for model in self._models]
