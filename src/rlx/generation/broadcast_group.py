"""The process group of a weight sync's broadcasts, which any member can leave whatever has become of the others."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.errors import BroadcastError, first_line
from rlx.policy import rendezvous

_ABORTED = "rlx/aborted"  # the key in the store by which the sender tells the receivers
_POLL_SECONDS = 0.25


class BroadcastGroup:
    """This is a group of the sending rank, which is member 0, and the receivers, over NCCL or gloo.

    Only `abort` ends a wait for a member that has frozen, or for one that waits for such a member. The driver has the
    sender call it, and a thread of each receiver hears of that through the sender's store. Every wait in the group
    then raises BroadcastError.
    """

    def __init__(self, address: str, port: int, member: int, size: int, device: torch.device) -> None:
        self._address, self._port = address, port
        self._member, self._size = member, size
        self._device = device
        self._store: dist.TCPStore | None = None  # the server, on the sender
        self._backend: Future[Any] = Future()
        self._aborted = threading.Event()
        self._aborting = threading.Lock()

    @classmethod
    def of_sender(cls, address: str, receivers: int, device: torch.device) -> Self:
        store = rendezvous.open_store(address)
        group = cls(address, store.port, 0, 1 + receivers, device)
        group._store = store
        return group

    @property
    def port(self) -> int:
        return self._port

    def join(self) -> None:
        """Wait until all members have joined. Later calls return at once."""
        if not self._backend.running() and not self._backend.done():
            self._backend.set_running_or_notify_cancel()
            _in_background(self._form)  # neither library can break that off, so an abort leaves the thread behind
            if self._member:
                _in_background(self._follow_sender)
        with self._aborted_on_error():
            self._backend.result()

    def begin(self, buffers: Iterable[Tensor]) -> list[dist.Work]:
        """Start a broadcast of each buffer, and return without waiting."""
        with self._aborted_on_error():
            return [self._backend.result().broadcast(buffer, 0) for buffer in buffers if len(buffer)]

    def wait(self, broadcasts: list[dist.Work]) -> None:
        with self._aborted_on_error():
            for broadcast in broadcasts:
                broadcast.wait()

    def abort(self) -> None:
        """Leave the group. Any thread may call this, and no broadcast touches a buffer afterwards."""
        with self._aborting:
            if self._aborted.is_set():
                return
            self._aborted.set()
            if self._store:
                self._store.set(_ABORTED, "")
            with suppress(InvalidStateError):  # it has formed, or failed to
                self._backend.set_exception(BroadcastError("it was aborted while its group formed"))
            if not self._backend.exception():
                self._disconnect(self._backend.result())

    @contextmanager
    def _aborted_on_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = "it was aborted" if self._aborted.is_set() else first_line(error)
            self.abort()  # or those that this member passes the bytes on to would wait for it
            raise BroadcastError(cause) from None
        if self._aborted.is_set():  # NCCL reports an aborted broadcast as complete
            raise BroadcastError("it was aborted")

    def _form(self) -> None:
        try:
            backend = self._new_backend(rendezvous.join_store(self._address, self._port))
        except Exception as error:
            with suppress(InvalidStateError):  # nobody waits after an abort
                self._backend.set_exception(error)
            return
        try:
            self._backend.set_result(backend)
        except InvalidStateError:
            self._disconnect(backend)

    def _new_backend(self, store: dist.Store) -> Any:
        arguments = store, self._member, self._size, rendezvous.PATIENCE
        if self._device.type != "cuda":
            return dist.ProcessGroupGloo(*arguments)
        # Otherwise torch starts a watchdog for the group, which ends this process when a peer has died.
        with _variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
            nccl: Any = dist.ProcessGroupNCCL
            backend = nccl(*arguments)
        # NCCL connects in its first broadcast, and blocks the calling thread until then.
        backend.broadcast(torch.zeros(1, dtype=torch.uint8, device=self._device), 0).wait()
        return backend

    def _disconnect(self, backend: Any) -> None:
        if self._device.type == "cuda":
            backend.abort()
            return
        # gloo's `abort` does nothing. But when a receive times out, gloo closes all connections of that interface,
        # which fails whatever is in progress. A receive from a peer that has gone fails too early for that.
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1  # the tag chooses among them
        peers = [member for member in range(self._size) if member != self._member]
        for peer, tag in itertools.product(peers, range(interfaces)):
            with suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, tag).wait(timedelta(milliseconds=1))

    def _follow_sender(self) -> None:
        with suppress(RuntimeError):  # the store has closed, so the sender has left the group or died
            store = rendezvous.join_store(self._address, self._port)
            while not store.check([_ABORTED]) and not self._aborted.wait(_POLL_SECONDS):
                pass
        self.abort()


def _in_background(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="rlx-broadcast", daemon=True).start()


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    earlier = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[name]
        else:
            os.environ[name] = earlier
