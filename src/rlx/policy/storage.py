"""A policy's state on the disk, in torch's distributed checkpoint format, which any layout of ranks can read."""

import asyncio
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from rlx.errors import UserError, failed_write, first_line
from rlx.models.tensor_index import Reader, read_metadata

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


class Storage:
    """A `Storage` is one rank's writer and reader of a policy's distributed checkpoints."""

    def __init__(self, sharded: bool) -> None:
        # A group of its own, since the writer's collectives run beside those of training.
        self._group = dist.new_group(backend="gloo") if sharded else None
        self._writing: Future[Any] | None = None

    def save(self, state: dict[str, Any], folder: Path) -> None:
        """Shards are copied to host memory and written from there. A lone rank spares the memory, and writes now."""
        with _writing():
            if self._group:
                self._writing = dcp.async_save(state, checkpoint_id=folder, process_group=self._group)  # type: ignore[assignment]
            else:
                dcp.save(state, checkpoint_id=folder, no_dist=True)

    def write_with(self, planner: dcp.SavePlanner, folder: Path) -> None:
        """Writes in the background what the planner holds, which must be copies that training leaves alone."""
        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(dcp.save, {}, checkpoint_id=folder, planner=planner, process_group=self._group)
        writer.shutdown(wait=False)

    async def saved(self) -> None:
        if writing := self._writing:
            await asyncio.to_thread(writing.exception)
            self._writing = None
            with _writing():
                writing.result()

    def names(self, folder: Path) -> set[str]:
        """Returns the names of the tensors that are stored there."""
        return set(_metadata(folder).state_dict_metadata)

    def read(self, folder: Path, name: str) -> torch.Tensor:
        """Returns one stored tensor, whatever its size. All ranks must call this together."""
        entry: Any = _metadata(folder).state_dict_metadata[name]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype)
        self.load({name: tensor}, folder)
        return tensor

    def load_present(self, weights: dict[str, torch.Tensor], folder: Path) -> None:
        """Load those of a model's tensors that the checkpoint holds. The others keep the starting model's values."""
        stored = self.names(folder) if weights else set()
        if present := {name: tensor for name, tensor in weights.items() if f"model.{name}" in stored}:
            self.load({"model": present}, folder)

    def load(self, state: dict[str, Any], folder: Path, planner: dcp.LoadPlanner | None = None) -> None:
        _metadata(folder)  # torch would hide why it cannot be read
        try:
            dcp.load(
                state,
                storage_reader=Reader(folder),
                planner=planner,
                process_group=self._group,
                no_dist=not self._group,
            )
        except dcp.CheckpointException as wrapper:
            raise UserError(
                f"{folder} does not fit this model: {first_line(_root(wrapper))}\n"
                "Restore the model.name and model.lora that it was saved with, or name a new run.dir."
            ) from None


def _metadata(folder: Path) -> dcp.Metadata:
    try:
        return read_metadata(folder)
    except ValueError as error:
        raise UserError(f"{error} Restore it from a copy, or take another checkpoint.") from None


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as wrapper:
        raise failed_write(_root(wrapper)) from None


def _root(wrapper: dcp.CheckpointException) -> BaseException:
    """torch wraps a failure once or twice."""
    error = next(iter(wrapper.failures.values()))[0]
    return error.__context__ if isinstance(error.__context__, OSError) else error
