"""A sandbox on this machine: one process tree, with the server at its root."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, Self

from rlx.config.envs import SandboxConfig
from rlx.sandbox.base import Output, SandboxLostError
from rlx.sandbox.commands import server_command

_SLACK_SECONDS = 30.0  # for the server's own work, on a busy machine
_MAX_ANSWER_BYTES = 64 * 2**20


class LocalSandbox:
    def __init__(self, config: SandboxConfig, process: asyncio.subprocess.Process, errors: IO[bytes]) -> None:
        self._config, self._process, self._errors = config, process, errors

    @classmethod
    async def start(cls, config: SandboxConfig, image: str | None = None) -> Self:
        """Raises RuntimeError with the backend's own complaint, if it does not come up."""
        command, errors = server_command(config, image), tempfile.TemporaryFile()  # noqa: SIM115  # closed in `close`
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=errors,
            env={name: os.environ[name] for name in ("PATH", "HOME") if image and name in os.environ},  # Apptainer's
            limit=_MAX_ANSWER_BYTES,
            start_new_session=True,
        )
        sandbox = cls(config, process, errors)
        try:
            await sandbox._call("write", {}, seconds=4 * _SLACK_SECONDS)
        except BaseException as error:
            complaint = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
            await sandbox.close()
            if isinstance(error, SandboxLostError):
                raise RuntimeError(f"the sandbox did not start: {complaint or error}") from None
            raise
        return sandbox

    async def python(self, code: str) -> Output:
        return await self._run("python", code, self._config.timeout)

    async def shell(self, command: str, timeout: float | None = None) -> Output:
        """Each command has a new shell, in the working folder."""
        return await self._run("shell", command, timeout or self._config.timeout)

    async def unpack(self, tar: bytes) -> None:
        await self._call("unpack", base64.b64encode(tar).decode())

    async def write(self, files: Mapping[str, bytes | None]) -> None:
        """None removes a file."""
        encoded = {path: None if data is None else base64.b64encode(data).decode() for path, data in files.items()}
        await self._call("write", encoded)

    async def mark(self) -> None:
        await self._call("mark")

    async def changes(self) -> dict[str, bytes | None]:
        """What `write` takes to repeat, elsewhere, all that happened to the working folder since `mark`."""
        changes = await self._call("changes")
        with _distrust():
            return {str(path): None if data is None else base64.b64decode(data) for path, data in changes.items()}

    async def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()  # the server then ends, and its namespace with it
        try:
            await asyncio.wait_for(self._process.wait(), 2)
        except TimeoutError:
            pass  # it is in the middle of a command, and is killed below
        finally:
            self._errors.close()
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    async def _run(self, method: str, text: str, timeout: float) -> Output:
        result = await self._call(method, text, timeout, seconds=timeout + _SLACK_SECONDS)
        with _distrust():
            status = result["status"]
            return Output(
                str(result["output"])[: self._config.max_output + 200], status if status is None else int(status)
            )

    async def _call(self, method: str, *arguments: Any, seconds: float = _SLACK_SECONDS) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        with _distrust():
            async with asyncio.timeout(seconds):
                self._process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
                await self._process.stdin.drain()
                answer = json.loads(await self._process.stdout.readline())
            if "error" in answer:
                raise SandboxLostError(f"{answer['error']:.300}")
            return answer["result"]


@contextlib.contextmanager
def _distrust() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise SandboxLostError("it stopped answering, as when its memory or its processes pass their caps") from None
