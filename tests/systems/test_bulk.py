"""Routes, kept sets and teachers' top k under a real Ray, where they go from actor to actor."""

import asyncio
import gc
import io
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from ray._private import internal_api

from rlx.artifacts.rollout_buffer import read_rollout_buffer, save_arrays
from rlx.artifacts.run_folder import RunFolder
from rlx.bulk import Stored
from rlx.cluster.ray.client import ActorClient
from rlx.cluster.ray.serialization import ObjectPart, SentByRay
from rlx.errors import RunError
from rlx.records import KeptSets
from rlx.rollout.collector import RolloutCollector
from tests.support.ray_nodes import RayNodes
from tests.support.runs import assert_each_task_once, assert_same_run, metrics, named, read_jsonl

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ray"), pytest.mark.timeout(900)]

ON_RAY = ["cluster=ray", "rollout.workers=1"]
INLINE_BYTES = 100 * 1024  # Ray hands a smaller result to its owner, and does not keep it in the store


@pytest.fixture
def bulky(small, tiny):
    """The wide vocabulary makes a group's kept sets too large to be inlined, and the episodes are split by sequence."""
    return [
        *(argument for argument in small if not argument.startswith("env")),
        *(f"model.name={tiny('qwen3_moe', vocab_size=300)}", "env._target_=tests.support.envs.TwoQuestions"),
        *("policy.router_replay=true", "generation.top_p=0.99", "generation.max_new_tokens=30", "run.save_tokens=true"),
        *("algorithm.prompts_per_step=2", "policy.micro_batch_tokens=60", "run.steps=2", "generation.replicas=1"),
    ]


class Received:
    """What the driver finds in the actors' answers."""

    def __init__(self):
        self.bulk = []  # the method and the array, for each that should have stayed in the store
        self.stored = set()  # the methods whose answers left something there
        self.inlined = set()  # those for which Ray gave it to the driver all the same

    def note(self, method, result):
        def look_at(part):
            if isinstance(part, ObjectPart):
                self.stored.add(method)
                ray.wait([part.reference], fetch_local=False)  # the answer may be known a moment before its bulk
                [place] = ray.experimental.get_local_object_locations([part.reference]).values()
                if place["object_size"] < INLINE_BYTES:
                    self.inlined.add(method)
            elif isinstance(part, KeptSets) and not isinstance(part.token_ids, Stored):
                self.bulk.append((method, part.token_ids))
            elif isinstance(part, np.ndarray) and part.ndim > 1 and part.dtype != np.int64:  # not the experts' load
                self.bulk.append((method, part))
            return 0 if isinstance(part, ObjectPart | SentByRay) else None

        class Walker(pickle.Pickler):
            def persistent_id(self, part):
                return look_at(part)

        Walker(io.BytesIO()).dump(result)


@pytest.fixture
def received(monkeypatch):
    call, received = ActorClient.call, Received()

    async def noting(self, method, *args):
        result = await call(self, method, *args)
        if not self.name.startswith("engine"):  # a stale batch has the driver sample a few tokens itself
            received.note(method, result)
        return result

    monkeypatch.setattr(ActorClient, "call", noting)
    return received


def bytes_in_store():
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used


async def until_buffered(collector, groups):
    while len(collector.rollout_buffer()) < groups:
        await asyncio.sleep(0.01)


def test_distillation_gives_the_local_weights_with_no_bulk_in_the_driver_and_none_left_after_a_step(
    rlx, bulky, tiny, received, monkeypatch
):
    teacher = [f"algorithm.teacher={tiny(seed=1, vocab_size=200)}", "algorithm.top_k=64"]  # it lacks some sampled ids
    arguments = [*bulky, "algorithm=distill", *teacher, "algorithm.minibatches=2", "data.validation=val.jsonl"]
    rlx(*arguments, "run.dir=local")

    next_batch, before, after = RolloutCollector.next_batch, [], []

    async def measuring_the_store(self, step):
        deadline = time.monotonic() + 60  # the last step's rollouts may still be on their way to the disk
        while bytes_in_store() and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        before.append(bytes_in_store())
        groups = await next_batch(self, step)
        after.append(bytes_in_store())
        return groups

    monkeypatch.setattr(RolloutCollector, "next_batch", measuring_the_store)
    gc.disable()  # a cycle would hold a step's bulk until the next full collection, which may be many steps away
    try:
        rlx(*arguments, *ON_RAY)
    finally:
        gc.enable()

    assert not received.bulk and received.stored == {"play", "score"} and "play" not in received.inlined
    assert before == [0, 0] and min(after) > 2 * INLINE_BYTES
    assert_same_run("run", "local")
    assert all(row["train/grad_norm"] > 0 and "train/router_mismatch" in row for row in metrics("run")[1:])
    assert all(len(line["sequences"]) == 2 and line["kept_sets"] for line in read_jsonl("run/rollouts/step_2.jsonl"))
    assert metrics("run")[-1]["val/teacher_kl"] > 0


@pytest.mark.matrix
def test_a_worker_writes_the_rollout_buffer_also_after_a_death_and_reads_it_back(rlx, bulky, received, monkeypatch):
    arguments = [*bulky, "algorithm=async_grpo", "checkpoint.every=0"]
    next_batch, call, killed = RolloutCollector.next_batch, ActorClient.call, []

    async def stopping_with_a_full_buffer(self, step):
        if step == 1:
            await until_buffered(self, 2)
            raise RunError("The test stops here.")
        groups = await next_batch(self, step)
        await until_buffered(self, 2)
        return groups

    async def killing_the_first_writer(self, method, *args):
        if args[:1] == (save_arrays,) and not killed:
            killed.extend(named(os.getpid(), "rollout worker"))
            killed[0].kill()
        return await call(self, method, *args)

    with monkeypatch.context() as patch:
        patch.setattr(RolloutCollector, "next_batch", stopping_with_a_full_buffer)
        patch.setattr(ActorClient, "call", killing_the_first_writer)
        rlx(*arguments, "run.dir=local", status=1)
        assert "It is restarted (1 of 3)" in rlx(*arguments, *ON_RAY, status=1)

    def buffered(run):
        identity = RunFolder(Path(run)).manifest["identity"]
        groups = read_rollout_buffer(Path(run, "checkpoints/step_1/backlog.safetensors"), identity, lambda _: (0, None))
        return [
            (each.kept_sets.tolist(), [sequence.routed_experts.tolist() for sequence in each.sequences])
            for _, group in sorted(groups.items())
            for each in group.trajectories
        ]

    assert buffered("run") == buffered("local") and len(buffered("run")) == 8
    shutil.copytree("run", "resumed_locally")
    rlx(*arguments, "policy.workers=2", "run.dir=resumed_locally")
    received.stored.clear()
    rlx(*arguments, "policy.workers=2", *ON_RAY)
    assert not received.bulk and received.stored == {"run_in_thread"} and not received.inlined
    assert_same_run("run", "resumed_locally")
    assert metrics("run")[-1]["train/grad_norm"] > 0 and not list(Path("run").rglob("*.unfinished"))


@pytest.mark.matrix
def test_lost_bulk_costs_a_checkpoint_its_buffer_and_sends_the_run_back_there(rlx, bulky, monkeypatch):
    next_batch = RolloutCollector.next_batch

    async def losing_a_buffered_group(self, step):
        groups = await next_batch(self, step)
        if step == 0:
            await until_buffered(self, 2)
            # Ray loses an object only with its node, so this gets a reference that likewise yields an error.
            part = self.rollout_buffer()[3].trajectories[0].kept_sets.token_ids
            object.__setattr__(part, "reference", ray.remote(num_cpus=0)(lambda: 1 / 0).remote())
        return groups

    monkeypatch.setattr(RolloutCollector, "next_batch", losing_a_buffered_group)
    output = rlx(*bulky, *ON_RAY, "algorithm=async_grpo", "checkpoint.every=1", "policy.workers=2")
    assert "The checkpoint of step 1 has no rollout buffer" in output
    assert "A part of the batch was lost" in output and "The run goes back to step 1 (restart 1 of 3)" in output
    assert_each_task_once("run", tasks=10, count=4)
    assert max(row["train/logprob_error"] for row in metrics("run")) < 1e-4
    assert not list(Path("run").rglob("*.unfinished"))


@pytest.mark.matrix
def test_bulk_that_is_lost_with_its_node_is_an_error_for_the_actor_that_is_sent_it():
    with RayNodes(2, {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}) as nodes:
        command = [*nodes.network.inside(0), sys.executable, "-m", "tests.support.lost_node", nodes.address]
        with subprocess.Popen(command, env=os.environ | nodes.variables, stdout=subprocess.PIPE, text=True) as driver:
            try:
                while not Path("made").exists():
                    assert driver.poll() is None
                    time.sleep(0.1)
                nodes.stop(1)
                assert "A part of the batch was lost with the node that held it" in driver.communicate(timeout=300)[0]
            finally:
                driver.kill()
