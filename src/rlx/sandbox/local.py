"""A sandbox's server on this machine: one process tree, with the server at its root."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
from typing import IO, Any, Self

from rlx.config.envs import SandboxConfig
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.commands import server_command
from rlx.sandbox.workspace import SLACK_SECONDS, distrust

_MAX_ANSWER_BYTES = 64 * 2**20


class LocalServer:
    def __init__(self, process: asyncio.subprocess.Process, errors: IO[bytes]) -> None:
        self._process, self._errors = process, errors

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
        server = cls(process, errors)
        try:
            await server.call("write", [{}], 4 * SLACK_SECONDS)
        except BaseException as error:
            complaint = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
            await server.close()
            if isinstance(error, SandboxLostError):
                raise RuntimeError(f"the sandbox did not start: {complaint or error}") from None
            raise
        return server

    async def call(self, method: str, arguments: list[Any], seconds: float) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        with distrust():
            async with asyncio.timeout(seconds):
                self._process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
                await self._process.stdin.drain()
                answer = json.loads(await self._process.stdout.readline())
            if "error" in answer:
                raise SandboxLostError(f"{answer['error']:.300}")
            return answer["result"]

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
