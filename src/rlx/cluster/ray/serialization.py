"""Pickles what goes to and from an actor, with Ray's references and handles kept beside the bytes.

Ray would unpickle a call before the actor could set its environment or install the user's modules. Its arrays would
also be read-only views, which pin their whole object in the store. Only bulk is left to Ray, so that an actor can
copy the arrays that it needs out of an object, and never touch the others.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from rlx.bulk import Bulk, Stored
from rlx.errors import BulkLostError, first_line
from rlx.process.concurrency import gather
from rlx.process.messages import pickling, unpickling


class SentByRay:
    """This is the base of objects that hold something which only Ray can serialize, such as an actor's handle."""


@dataclass(frozen=True, slots=True)
class ObjectPart(Stored):
    """This is one value of an object in the store, which is a result's list of arrays or the message of a list."""

    reference: Any  # Ray's
    index: int


_SET_ASIDE = (Bulk, ObjectPart, SentByRay)
_LARGE_BYTES = 4096


@dataclass(frozen=True)
class Message:
    """A message is a pickled value, with the parts of it that Ray must carry itself."""

    description: str  # which names the value in an error
    pickled: bytes
    buffers: list[NDArray[np.uint8]]  # of its large arrays, which Ray copies straight into the store
    attached: list[Any]  # each an ObjectPart, a SentByRay, or an index into the bulk

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(map(len, self.buffers))


class _Pickler(pickle.Pickler):
    """This pickler sets aside what Ray must carry, and writes its position among those parts."""

    def __init__(self, file: io.BytesIO, buffers: list[NDArray[np.uint8]], bulk: list[np.ndarray] | None) -> None:
        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _LARGE_BYTES:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        super().__init__(file, protocol=5, buffer_callback=stays_in_pickle)
        self.attached: list[Any] = []
        self._bulk = bulk

    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, _SET_ASIDE):
            return None
        if isinstance(part, Bulk):
            assert self._bulk is not None, "only a result can hold bulk"
            self._bulk.append(part.array)
            part = len(self._bulk) - 1
        self.attached.append(part)
        return len(self.attached) - 1


class _Unpickler(pickle.Unpickler):
    """This unpickler puts back what was set aside."""

    def __init__(self, message: Message, attached: list[Any]) -> None:
        super().__init__(io.BytesIO(message.pickled), buffers=(buffer.copy() for buffer in message.buffers))
        self._attached = attached

    def persistent_load(self, position: int) -> Any:
        return self._attached[position]


def pack(value: Any, description: str, bulk: list[np.ndarray] | None = None) -> Message:
    """Raises SerializationError. For a result, the content of each `Bulk` is moved to `bulk`."""
    file = io.BytesIO()
    buffers: list[NDArray[np.uint8]] = []
    pickler = _Pickler(file, buffers, bulk)
    with pickling(description):
        pickler.dump(value)
    return Message(description, file.getvalue(), buffers, pickler.attached)


def unpack_result(message: Message, bulk_reference: Any) -> Any:
    """Raises SerializationError. What the actor marked as bulk stays in the object store."""
    attached = [ObjectPart(bulk_reference, part) if isinstance(part, int) else part for part in message.attached]
    with unpickling(message.description):
        return _Unpickler(message, attached).load()


async def unpack_arguments(message: Message) -> Any:
    """Raises SerializationError. Each `Stored` is replaced by its value."""
    attached = message.attached
    indices = defaultdict[Any, set[int]](set)  # by reference
    for part in attached:
        if isinstance(part, ObjectPart):
            indices[part.reference].add(part.index)
    if indices:
        values = dict(zip(indices, await gather(*(_fetch(*entry) for entry in indices.items())), strict=True))
        attached = [values[part.reference][part.index] if isinstance(part, ObjectPart) else part for part in attached]
    with unpickling(message.description):
        return _Unpickler(message, attached).load()


async def _fetch(reference: Any, indices: Iterable[int]) -> dict[int, Any]:
    try:
        content = await reference
    except ray.exceptions.RayError as error:
        raise BulkLostError(
            f"A part of the batch was lost with the node that held it: {type(error).__name__}: {first_line(error)}"
        ) from None
    if isinstance(content, Message):
        return dict(enumerate(await unpack_arguments(content)))
    return {index: content[index].copy() for index in indices}
