"""Has the training ranks compute the checksums of a checkpoint's files, which would take one machine too long."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rlx.artifacts import checksums
from rlx.errors import RunError
from rlx.policy.worker_group import WorkerGroup
from rlx.process.concurrency import gather

_WRITER = re.compile(r"__(\d+)_\d+\.distcp$")  # torch names a shard by the rank that wrote it


async def checksums_by_ranks(ranks: WorkerGroup, folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of these files. A shard goes to the rank that wrote it, whose node may still have it cached.

    This takes no lock and involves no collective, so training can go on meanwhile.
    """
    names_by_rank = defaultdict(list)
    for number, name in enumerate(sorted(names)):
        writer = _WRITER.search(name)
        names_by_rank[(int(writer[1]) if writer else number) % len(ranks.handles)].append(name)
    calls = (ranks.call_one(rank, "checksums", folder.absolute(), part) for rank, part in names_by_rank.items())
    found: dict[str, str] = {}
    for (rank, part), answer in zip(names_by_rank.items(), await gather(*calls), strict=True):
        if isinstance(answer, OSError):
            # The file itself is at fault only if this raises too.
            await checksums.in_thread(folder, [answer.filename] if answer.filename else part)
            raise RunError(
                f"Training rank {rank} cannot read {answer.filename or folder}: {answer.strerror}. The driver can, so "
                "check how that rank's node mounts the run folder, and repeat the command."
            )
        found |= answer
    return dict(sorted(found.items()))
