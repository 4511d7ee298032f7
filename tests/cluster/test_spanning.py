"""The processes of an engine that spans nodes start, fail and end as one."""

import ast
import asyncio
import os
import signal
from functools import partial

import psutil
import pytest

from rlx.cluster import spanning
from rlx.cluster.nodes import LocalNode, Machine
from rlx.cluster.placement import Placement
from rlx.config.algorithms import GrpoConfig
from rlx.config.clusters import ClusterConfig
from rlx.config.engines import VllmConfig
from rlx.config.policies import PolicyConfig
from rlx.config.schema import Config
from rlx.errors import BroadcastError, UserError
from rlx.process.worker import WorkerDiedError
from tests.support.engine_parts import Part
from tests.support.runs import ROOT


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts the one engine of three nodes, of which the first trains."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'src'}:{ROOT}")
    monkeypatch.setattr(spanning, "_ECHO_SECONDS", 0.5)
    groups = {"policy": PolicyConfig(), "generation": VllmConfig(tensor_parallel=4), "cluster": ClusterConfig(nodes=3)}
    nodes = [LocalNode(Machine(f"10.0.0.{node}", None, 2, [f"{node}a", f"{node}b"])) for node in range(3)]
    placement = Placement(Config(algorithm=GrpoConfig(max_staleness=1), **groups), nodes, is_local=False)

    async def started(failing=None):
        engine = await placement.start_engine(0, partial(Part, tmp_path, failing), None)
        try:
            assert await engine.call("start") == 0
        except UserError:
            await engine.close()
            raise
        return engine, [ast.literal_eval((tmp_path / f"part{node_rank}").read_text()) for node_rank in range(2)]

    return started


def living(folder):
    return [path for path in folder.glob("*.pid") if psutil.pid_exists(int(path.stem))]


def test_each_part_has_its_nodes_gpus_and_knows_the_leaders_port(start, tmp_path):
    async def main():
        engine, parts = await start()
        addresses = ("10.0.0.1", "10.0.0.2")
        assert [part[:3] for part in parts] == [(addresses, 1234, "1a,1b"), (addresses, 1234, "2a,2b")]
        engine.excused = ("generate",)
        assert (engine.leader.excused, engine.leader.name) == (("generate",), "engine 0")
        with pytest.raises(UserError, match="a collective broke"):
            await engine.call("fail")
        assert engine.alive
        await engine.close()
        assert not living(tmp_path)

    asyncio.run(main())


@pytest.mark.parametrize(("node_rank", "name"), [(0, "The engine 0 ("), (1, "The engine 0 follower 1 (")])
def test_the_death_of_any_part_ends_all_and_explains_the_errors_that_came_before_it(start, tmp_path, node_rank, name):
    async def main():
        engine, parts = await start()
        calls = asyncio.gather(engine.call("generate"), engine.call("fail"), return_exceptions=True)
        with pytest.raises(UserError):
            await engine.leader.call("fail")
        os.kill(parts[node_rank][-1], signal.SIGKILL)
        death = await engine.death()
        assert str(death).startswith(name)
        assert not engine.alive and not living(tmp_path)
        assert await calls == [death, death]

    asyncio.run(main())


def test_a_broadcast_that_broke_off_waits_for_no_news_of_a_death(start, monkeypatch):
    monkeypatch.setattr(spanning, "_ECHO_SECONDS", None)

    async def main():
        engine, _ = await start()
        try:
            with pytest.raises(BroadcastError):
                await asyncio.wait_for(engine.call("load_weights"), 30)
        finally:
            await engine.close()

    asyncio.run(main())


@pytest.mark.parametrize("step", ["constructor", "start"])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("error", UserError, "follower's own error"), ("death", WorkerDiedError, "follower 1 .* status 3")],
)
def test_a_follower_that_cannot_start_leaves_no_leader_waiting(start, tmp_path, step, fault, error, message):
    async def main():
        with pytest.raises(error, match=message):
            await start(f"{fault} in {step}")
        assert not living(tmp_path)

    asyncio.run(main())
