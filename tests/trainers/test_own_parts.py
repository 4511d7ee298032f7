"""A loop and a cluster of the user's own, named by `_target_`."""

from contextlib import asynccontextmanager
from pathlib import Path

from rlx.cluster.local import LocalCluster
from tests.support.runs import assert_same_run, metrics


async def loop_with_a_metric(rollouts, learner, engines, run, bonus):
    await engines.sync(run.step)
    await run.end_step()
    while not run.finished:
        groups = await run.interruptible(rollouts.next_batch(run.step))
        await engines.make_room()
        result = await learner.update(groups, run.step)
        run.commit(groups, result, rollouts.state())
        await engines.sync(run.step)
        await run.end_step({"time/bonus": bonus})


class NotingCluster:
    is_local = True

    def __init__(self, config, note):
        self._local, self._note = LocalCluster(config), Path(note)

    @asynccontextmanager
    async def allocate(self, folder):
        async with self._local.allocate(folder) as nodes:
            yield nodes
        self._note.write_text(f"{len(nodes)} given back")


def test_the_bare_loop_on_a_cluster_of_ones_own_is_the_same_run(rlx, small):
    rlx(*small, "run.dir=stock")
    loop = ["algorithm._target_=tests.trainers.test_own_parts.loop_with_a_metric", "+algorithm.bonus=7"]
    rlx(*small, *loop, "cluster._target_=tests.trainers.test_own_parts.NotingCluster", "+cluster.note=note.txt")
    assert_same_run("run", "stock")
    assert [row["time/bonus"] for row in metrics("run")] == [7, 7, 7]
    assert Path("note.txt").read_text() == "1 given back"
