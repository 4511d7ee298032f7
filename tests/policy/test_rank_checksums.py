"""The ranks read a checkpoint's files for their checksums, and the driver does not."""

import asyncio
import errno
import hashlib
import json
from functools import partial
from pathlib import Path

import pytest

from rlx.artifacts import checksums
from rlx.artifacts.checkpoints import Checkpoints, RunState
from rlx.errors import RunError, UserError
from rlx.policy.rank_checksums import checksums_by_ranks
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import InProcessHandle


class NotingWorker(TrainingWorker):
    async def checksums(self, folder, names):
        self.names = names
        return await super().checksums(folder, names)


def test_each_shard_is_read_by_the_rank_that_wrote_it_or_by_one_that_is_left():
    contents = {name: name.encode() * 200_000 for name in [".metadata", *(f"__{rank}_0.distcp" for rank in range(3))]}
    for name, content in contents.items():
        Path(name).write_bytes(content)
    workers, ranks = [NotingWorker(rank, 2, "cpu") for rank in range(2)], WorkerGroup()
    ranks.handles = {rank: InProcessHandle("rank", worker) for rank, worker in enumerate(workers)}
    found = asyncio.run(checksums_by_ranks(ranks, Path(), contents))
    assert found == {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    assert [worker.names for worker in workers] == [[".metadata", "__0_0.distcp", "__2_0.distcp"], ["__1_0.distcp"]]
    with pytest.raises(FileNotFoundError, match="gone"):
        asyncio.run(checksums_by_ranks(ranks, Path(), ["gone"]))


@pytest.mark.parametrize("at_open", [True, False])
def test_a_file_that_one_rank_cannot_read_is_damaged_only_if_the_driver_cannot_either(monkeypatch, at_open):
    class StaleWorker(TrainingWorker):
        async def checksums(self, folder, names):
            return OSError(errno.ESTALE, "Stale file handle", str(folder / names[0]) if at_open else None)

    async def save_weights(folder):
        (folder / "__1_0.distcp").write_bytes(b"weights")

    def unreadable(path):
        raise OSError(errno.EIO, "Input/output error", str(path))

    checkpoints, ranks = Checkpoints(Path("checkpoints")), WorkerGroup()
    ranks.handles = {rank: InProcessHandle("rank", StaleWorker(rank, 2, "cpu")) for rank in range(2)}
    asyncio.run(checkpoints.save(RunState(step=1), save_weights))
    with pytest.raises(RunError, match=r"^Training rank 1 cannot read .*: Stale file handle.* repeat the command.$"):
        asyncio.run(checkpoints.check_weights(1, partial(checksums_by_ranks, ranks)))
    monkeypatch.setattr(checksums, "of_file", unreadable)
    with pytest.raises(UserError, match=r"__1_0.distcp cannot be read: Input/output error. Restore it"):
        asyncio.run(checkpoints.check_weights(1, partial(checksums_by_ranks, ranks)))


@pytest.mark.system
@pytest.mark.matrix
def test_the_driver_reads_no_shard_at_a_save_or_a_resume(rlx, small, monkeypatch):
    real = checksums.of_file
    arguments = [*small, "policy.workers=2"]
    monkeypatch.setattr(checksums, "of_file", lambda path: pytest.fail(path) if ".distcp" in path.name else real(path))
    rlx(*arguments, "run.steps=1")
    checkpoint = Path("run/checkpoints/step_1")
    stored = json.loads((checkpoint / "state.json").read_text())["files"]
    assert list(stored) == ["policy/.metadata", "policy/__0_0.distcp", "policy/__1_0.distcp"]
    assert stored == {name: hashlib.sha256((checkpoint / name).read_bytes()).hexdigest() for name in stored}
    with (checkpoint / "policy/__1_0.distcp").open("ab") as file:
        file.write(b" ")
    assert "policy/__1_0.distcp is damaged" in rlx(*arguments, status=2)
