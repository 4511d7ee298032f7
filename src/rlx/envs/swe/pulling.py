"""Downloads the images that a data set publishes, as files for Apptainer."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from pathlib import Path

from rlx.sandbox.commands import find_apptainer

_PULL_SECONDS = 3600.0


class ImagePuller:
    """The puller downloads each image once, and only a few at a time."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(2)  # converting an image uses every core
        self._locks: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)  # SWE-smith's rows share their images
        self._errors: dict[Path, str] = {}

    async def pull(self, url: str, path: Path) -> None:
        """Raises RuntimeError with Apptainer's error message. Each image is tried once."""
        async with self._locks[path], self._slots:
            if not path.exists() and path not in self._errors and (error := await _pull(url, path)):
                self._errors[path] = f"{url} could not be pulled: {error}"
        if path in self._errors:
            raise RuntimeError(self._errors[path])


async def _pull(url: str, path: Path) -> str | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")  # a stopped download must not pass for an image
    command = [find_apptainer(url), "--silent", "pull", "--disable-cache", str(partial), url]
    process = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
    )
    try:
        _, error_output = await asyncio.wait_for(process.communicate(), _PULL_SECONDS)
        if process.returncode:
            return error_output.decode(errors="replace").strip() or f"exit status {process.returncode}"
        partial.replace(path)
        return None
    except TimeoutError:
        return f"it took more than {_PULL_SECONDS:.0f} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        partial.unlink(missing_ok=True)
