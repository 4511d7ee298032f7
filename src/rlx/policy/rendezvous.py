"""Where processes meet to form a group for collectives."""

import socket
from datetime import timedelta

from torch.distributed import TCPStore

# The driver's own limit on a stall comes first, and says who waits for what.
PATIENCE = timedelta(days=1)


def open_store(address: str) -> TCPStore:
    """Open a store on a free port of this address alone. By itself, torch listens on every interface."""
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    return TCPStore(address, port, None, True, PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach())


def join_store(address: str, port: int) -> TCPStore:
    store = TCPStore(address, port, None, False, timedelta(minutes=2))
    store.set_timeout(PATIENCE)
    return store
