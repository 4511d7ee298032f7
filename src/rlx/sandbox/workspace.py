"""Gives a shell and files, besides Python, in a sandbox that rlx runs itself on any machine."""

import base64
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlx.config.envs import SandboxConfig
from rlx.sandbox.base import Output, SandboxLostError

SLACK_SECONDS = 30.0  # for the server's own work, on a busy machine
_FILES_SECONDS = 120.0  # a large repository in a compressed image is slow to walk


class Server(Protocol):
    """This is a connection to the program in server.py, on this machine or on another node."""

    async def call(self, method: str, arguments: list[Any], seconds: float) -> Any: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class File:
    """This is the content of a file in a sandbox, with its kind."""

    data: bytes  # for a link, its target
    kind: str = "file"  # or "executable" or "link"


Changes = dict[str, File | None]  # by path; None removes a file


class Workspace:
    """A workspace is a sandbox that also has a shell, and files that can be written and compared."""

    def __init__(self, config: SandboxConfig, server: Server) -> None:
        self._config = config
        self._server = server

    async def python(self, code: str) -> Output:
        return await self._run("python", code, self._config.timeout, self._config.max_output)

    async def shell(self, command: str, timeout: float | None = None, max_output: int | None = None) -> Output:
        """Each command has a new shell, in the working folder. The limits default to those that the model has."""
        return await self._run("shell", command, timeout or self._config.timeout, max_output or self._config.max_output)

    async def unpack(self, tar: bytes) -> None:
        await self._call("unpack", base64.b64encode(tar).decode())

    async def write(self, files: Mapping[str, File | None]) -> None:
        encoded = {path: file and [file.kind, base64.b64encode(file.data).decode()] for path, file in files.items()}
        await self._call("write", encoded)

    async def mark(self) -> None:
        await self._call("mark")

    async def changes(self, skipped: Sequence[str] = ()) -> Changes:
        """Return what `write` takes to repeat, elsewhere, all that happened to the working folder since `mark`.

        `skipped` names files to leave out, and folders with a slash at their end.
        """
        changes = await self._call("changes", list(skipped))
        with bad_answer_loses_sandbox():
            return {
                str(path): None if entry is None else File(base64.b64decode(entry[1]), str(entry[0]))
                for path, entry in changes.items()
            }

    async def close(self) -> None:
        await self._server.close()

    async def _run(self, method: str, text: str, timeout: float, max_output: int) -> Output:
        result = await self._call(method, text, timeout, max_output, seconds=timeout + SLACK_SECONDS)
        with bad_answer_loses_sandbox():
            status = result["status"]
            return Output(str(result["output"])[: max_output + 200], status if status is None else int(status))

    async def _call(self, method: str, *arguments: Any, seconds: float = _FILES_SECONDS) -> Any:
        return await self._server.call(method, list(arguments), seconds)


@contextlib.contextmanager
def bad_answer_loses_sandbox() -> Iterator[None]:
    """The model's code can tamper with the server, so a missing or malformed answer counts as a lost sandbox."""
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise SandboxLostError("it stopped answering, as when its memory or its processes pass their caps") from None
