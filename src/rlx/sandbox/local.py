"""Runs a sandbox's server on this machine, as one process tree, with the server at its root."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

from rlx.config.envs import SandboxConfig
from rlx.process.timeouts import fair_timeout
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.commands import overlay_command, server_command
from rlx.sandbox.workspace import SLACK_SECONDS, bad_answer_loses_sandbox

_MAX_ANSWER_BYTES = 64 * 2**20
_PULL_SECONDS = 1800.0  # the first start of an image from a registry downloads and converts it
_APPTAINER_VARIABLES = ("PATH", "HOME", "APPTAINER_CACHEDIR", "APPTAINER_TMPDIR")


class LocalServer:
    """This is a sandbox server in a child process, which is called through its standard input and output."""

    def __init__(self, process: asyncio.subprocess.Process, errors: IO[bytes]) -> None:
        self._process = process
        self._errors = errors

    @classmethod
    async def start(cls, config: SandboxConfig, private: Sequence[Path], image: str | None = None) -> Self:
        """Raises RuntimeError with the backend's error message, if it does not come up."""
        if not (image and config.overlay):
            return await cls._start(server_command(config, image, private=private), image)
        # Apptainer holds the file open, so its name can go at once, and a killed run leaves nothing behind.
        with tempfile.TemporaryDirectory(prefix="rlx-") as folder:
            overlay = Path(folder, "overlay.img")
            command = overlay_command(config, image, overlay)
            made = await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=4 * SLACK_SECONDS)
            if made.returncode:
                raise RuntimeError(f"env.sandbox.overlay failed: {made.stderr.decode(errors='replace').strip()}")
            return await cls._start(server_command(config, image, overlay), image)

    @classmethod
    async def _start(cls, command: list[str], image: str | None) -> Self:
        errors = tempfile.TemporaryFile()  # noqa: SIM115  # closed in `close`
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=errors,
            env={name: os.environ[name] for name in _APPTAINER_VARIABLES if image and name in os.environ},
            limit=_MAX_ANSWER_BYTES,
            start_new_session=True,
        )
        server = cls(process, errors)
        try:
            await server.call("write", [{}], _PULL_SECONDS if image and "://" in image else 4 * SLACK_SECONDS)
        except BaseException as error:
            error_output = os.pread(errors.fileno(), 2000, 0).decode(errors="replace").strip()
            await server.close()
            if isinstance(error, SandboxLostError):
                raise RuntimeError(f"the sandbox did not start: {error_output or error}") from None
            raise
        return server

    async def call(self, method: str, arguments: list[Any], seconds: float) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        with bad_answer_loses_sandbox():
            async with fair_timeout(seconds):  # what runs out of time here is put down to the model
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
