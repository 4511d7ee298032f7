"""For a worker whose libraries start processes of their own."""

import functools
import secrets
import subprocess
from pathlib import Path

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}


@functools.cache
def end_with_this_process() -> subprocess.Popen[bytes]:
    """Its group is killed when it ends, even by SIGKILL: the shell reads from a pipe that only this process holds."""
    return subprocess.Popen(["sh", "-c", "read _; kill -s KILL -- -$PPID"], stdin=subprocess.PIPE)


def private_ray(home: Path) -> dict[str, str]:
    """The variables of a Ray that serves this run alone, on loopback."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes the clouds' metadata servers
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return {**NO_REPORTS, **token, "HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
