"""Which transport the weight sync takes, and the sender that the ranks get for it."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rlx.config.layout import Layout
from rlx.errors import UserError
from rlx.generation.base import EngineCapabilities, collectives
from rlx.generation.broadcast import BroadcastSender
from rlx.generation.delta import DeltaSender
from rlx.generation.transports import DirectSender, FileSender, Sender, SharedMemorySender

log = logging.getLogger(__name__)


def choose_transport(
    wanted: str, layout: Layout, in_driver: bool = False, engine_collectives: str | None = None
) -> str:
    """Return the transport for `cluster.weight_sync`. `engine_collectives` is known once the engines have started."""
    missing = {}  # by transport, what it needs and this run lacks
    if not set(layout.workers) <= set(layout.ranks) or sys.platform != "linux":
        missing["shared"] = "Linux, and a training rank on the device of every engine"
    if layout.device == "cuda" and layout.ranks[0] in layout.workers:
        missing["collective"] = "engines on other GPUs than the policy's"
    elif engine_collectives and engine_collectives != collectives(layout.device):
        missing["collective"] = _one_version(collectives(layout.device), engine_collectives)
    if wanted in missing:
        raise UserError(f"cluster.weight_sync={wanted} needs {missing[wanted]}. Set it to auto.")
    if wanted != "auto":
        return wanted
    fastest = next(transport for transport in ("shared", "collective", "files") if transport not in missing)
    if engine_collectives and fastest == "files":
        log.warning("Weights travel through files, which is slower. A broadcast needs %s.", missing["collective"])
    return "direct" if in_driver else fastest


def sender_factory(
    transport: str, address: str, device: str, folder: Path, capabilities: EngineCapabilities
) -> Callable[[], Sender]:
    """Return what builds the transport's sender on a rank. `address` is that of the first rank."""
    if transport == "collective":
        return partial(BroadcastSender, address, device)
    if transport == "files":
        return partial(FileSender, folder)
    if transport != "delta":
        return SharedMemorySender if transport == "shared" else DirectSender
    if (of_engines := capabilities.host_collectives) and of_engines != collectives("cpu"):
        log.warning("Deltas travel through files. A broadcast needs %s.", _one_version(collectives("cpu"), of_engines))
        return partial(DeltaSender, partial(FileSender, folder))
    return partial(DeltaSender, partial(BroadcastSender, address, "cpu"))


def _one_version(of_policy: str, of_engines: str) -> str:
    return (
        f"one version at both ends, and the policy has {of_policy} and the engines {of_engines} "
        "(docs/install.md lists the versions that agree)"
    )
