"""The system's limits on this process, which its children inherit."""

import resource
import sys
from pathlib import Path

# macOS reports no hard limit on open files, and yet refuses a soft one above this.
_WITHOUT_A_HARD_LIMIT = 10240


def raise_open_file_limit() -> int:
    """Raise the soft limit to the hard one, and return it. Each episode of an agent holds two sockets here."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, _WITHOUT_A_HARD_LIMIT) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def limit_memory_growth(extra_bytes: int) -> None:
    """From here on, an allocation beyond what is in use now and `extra_bytes` raises a MemoryError."""
    if sys.platform == "linux":  # macOS does not enforce the limit
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY or soft > in_use + extra_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (in_use + extra_bytes, hard))
