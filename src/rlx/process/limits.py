"""The system's limits on this process, which its children inherit."""

import resource

# macOS reports no hard limit on open files, and yet refuses a soft one above this.
_WITHOUT_A_HARD_LIMIT = 10240


def raise_open_file_limit() -> int:
    """Raise the soft limit to the hard one, and return it. Each episode of an agent holds two sockets here."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, _WITHOUT_A_HARD_LIMIT) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
