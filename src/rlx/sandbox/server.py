"""Runs inside a sandbox, and answers one line of JSON for each that it reads.

Its text is handed to whatever Python a task's image has, so it keeps to the standard library of 3.6. Nothing that it
says is trusted outside: the model's code runs as the same user.
"""

import base64
import contextlib
import errno
import io
import json
import os
import resource
import select
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import threading
import time
from typing import Any, Callable, Dict, List, Optional, Tuple

KERNEL = """
import ast, json, os, sys, traceback
cells, done, scope = os.fdopen(int(sys.argv[1])), int(sys.argv[2]), {"__name__": "__main__"}
for line in cells:
    status = b"0"
    try:
        tree = ast.parse(json.loads(line), "<cell>")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "<cell>", "exec"), scope)
        value = last and eval(compile(ast.Expression(last.value), "<cell>", "eval"), scope)
        if value is not None:
            print(repr(value))
    except BaseException as error:
        status = b"1"
        frames = None if isinstance(error, SyntaxError) else error.__traceback__.tb_next
        traceback.print_exception(type(error), error, frames)
    os.write(done, status)
"""
IGNORED = {".git", "__pycache__", ".pytest_cache"}


def native(text: str) -> str:
    """Return text that reaches the system as UTF-8, also from Python 3.6 in an image without a locale for that."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


class Server:
    """This is the object inside the sandbox whose methods the driver calls."""

    def __init__(self) -> None:
        self.kernel: Optional[Tuple[Any, int, int]] = None
        self.groups: List[int] = []
        self.before: Dict[str, Tuple[int, float]] = {}

    def shell(self, command: str, timeout: float, max_output: int) -> Dict[str, Any]:
        try:
            process = self.spawn([shutil.which("bash") or "sh", "-c", native(command)])
        except (ValueError, OSError) as error:  # a null byte, or too long a command, does the sandbox no harm
            if isinstance(error, OSError) and error.errno != errno.E2BIG:
                raise
            return {"output": "The command could not be run: {}".format(error), "status": 126}
        output, finished = self.collect(process, lambda: process.poll() is not None, timeout, max_output)
        process.stdout.close()
        return {"output": output, "status": process.wait() if finished else None}

    def python(self, code: str, timeout: float, max_output: int) -> Dict[str, Any]:
        if self.kernel is None:
            kernel_in, cells = os.pipe()
            done, kernel_out = os.pipe()
            command = [sys.executable, "-u", "-c", KERNEL, str(kernel_in), str(kernel_out)]
            self.kernel = self.spawn(command, kernel_in, kernel_out), cells, done
            os.close(kernel_in)
            os.close(kernel_out)
        process, cells, done = self.kernel
        with contextlib.suppress(BrokenPipeError), os.fdopen(cells, "w", closefd=False) as file:  # a death shows below
            file.write(json.dumps(code) + "\n")
        output, finished = self.collect(
            process, lambda: bool(select.select([done], [], [], 0)[0]), timeout, max_output, done
        )
        status = os.read(done, 1) if finished else b""
        if status not in (b"0", b"1"):
            self.kill(process.pid)
            self.kernel = None
            output += "\n[The interpreter was restarted, and its variables are gone.]"
        return {"output": output, "status": int(status != b"0") if finished else None}

    def unpack(self, archive: str) -> None:
        options: Dict[str, Any] = {"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(archive))) as tar:
            tar.extractall(**options)

    def write(self, files: Dict[str, Optional[List[str]]]) -> None:
        """Each file is its kind and its content. Removals come first, since a file may take a folder's place."""
        files = {native(path): entry for path, entry in files.items()}
        for path in (path for path in files if files[path] is None and os.path.lexists(path)):
            os.remove(path)
            with contextlib.suppress(OSError):  # it stops at the first folder that is not empty
                os.removedirs(os.path.dirname(path))
        for path, entry in files.items():
            if entry is None:
                continue
            kind = entry[0]
            content = base64.b64decode(entry[1])
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            if os.path.lexists(path):
                os.remove(path)
            if kind == "link":
                os.symlink(content, path)
                continue
            with open(path, "wb") as file:
                file.write(content)
            os.chmod(path, 0o755 if kind == "executable" else 0o644)

    def mark(self) -> None:
        self.before = self.listing()

    def changes(self, skipped: List[str]) -> Dict[str, Optional[List[str]]]:
        """Return the files and links that differ from the mark, with None for those that are gone."""
        now = self.listing()
        skipped = list(map(native, skipped))
        exact = set(skipped)
        folders = tuple(path for path in skipped if path.endswith("/"))
        return {
            os.fsencode(path).decode("utf-8", "surrogateescape"): self.read(path) if path in now else None
            for path in {*now, *self.before}
            if now.get(path) != self.before.get(path) and path not in exact and not path.startswith(folders)
        }

    def read(self, path: str) -> List[str]:
        if os.path.islink(path):
            return ["link", base64.b64encode(os.fsencode(os.readlink(path))).decode()]
        kind = "executable" if os.stat(path).st_mode & stat.S_IXUSR else "file"
        with open(path, "rb") as file:
            return [kind, base64.b64encode(file.read()).decode()]

    def listing(self) -> Dict[str, Tuple[int, float]]:
        found = {}
        for folder, folders, names in os.walk("."):
            folders[:] = [name for name in folders if name not in IGNORED]
            for path in (os.path.normpath(os.path.join(folder, name)) for name in names + folders):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    found[path] = status.st_size, status.st_ctime
        return found

    def spawn(self, command: List[str], *descriptors: int) -> Any:
        pipes: Dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, pass_fds=descriptors, start_new_session=True, **pipes)
        self.groups.append(process.pid)
        return process

    def kill(self, group: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def collect(
        self, process: Any, is_done: Callable[[], bool], timeout: float, max_output: int, *wake: int
    ) -> Tuple[str, bool]:
        """Return the start and the end of the output, and whether the work ended in time. If not, it is killed."""
        deadline = time.monotonic() + timeout
        half = max_output // 2
        pipe = process.stdout.fileno()
        kept = bytearray()
        dropped = 0
        finished = False
        while time.monotonic() < deadline:
            finished = finished or is_done()
            ready = pipe in select.select([pipe, *wake], [], [], 0 if finished else 0.02)[0]
            chunk = os.read(pipe, 2**20) if ready else b""
            kept += chunk
            dropped += max(0, len(kept) - 2 * half)
            del kept[half:-half]
            if finished:  # one read empties the pipe; anything later is from the background
                break
            if ready and not chunk:
                time.sleep(0.002)
        if not finished:
            self.kill(process.pid)
            process.wait()
        if dropped:
            kept[half:half] = "\n[{} bytes left out]\n".format(dropped).encode()
        return kept.decode(errors="replace"), finished


def watch(memory: int, max_processes: int) -> None:
    """Limits on each process do not add up, and do not bind root. Ending this process ends the whole sandbox."""
    while True:
        time.sleep(0.2)
        used = threads = 0
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open("/proc/{}/stat".format(pid), "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                threads += int(fields[17])
                used += int(fields[21]) * resource.getpagesize()
        if used > memory or threads > max_processes + 8:
            os._exit(1)


def main(settings: Dict[str, Any]) -> None:
    if settings["uid"]:
        os.setgroups([])
        os.setgid(settings["uid"])
        os.setuid(settings["uid"])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # which a Slurm job blocks, and commands may need
    os.environ.update(settings["variables"])
    os.makedirs(settings["folder"], exist_ok=True)
    os.chdir(settings["folder"])
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: settings["disk"]}
    if sys.platform == "linux":
        # The libraries of a task's image, such as torch, map far more address space than they use.
        limits[resource.RLIMIT_DATA if settings["image"] else resource.RLIMIT_AS] = settings["memory"]
    if settings["isolated"]:
        threading.Thread(target=watch, args=(settings["memory"], settings["max_processes"]), daemon=True).start()
    if settings["dedicated_user"]:  # the limit counts all the processes of a user
        limits[resource.RLIMIT_NPROC] = settings["max_processes"]
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))

    server = Server()
    try:
        for line in sys.stdin:
            method, arguments = json.loads(line)
            try:
                answer = {"result": getattr(server, method)(*arguments)}
            except (OSError, ValueError, MemoryError) as error:
                answer = {"error": "{}: {}".format(type(error).__name__, error)}
            print(json.dumps(answer), flush=True)
    finally:
        if not settings["isolated"]:
            for group in server.groups:
                server.kill(group)
            shutil.rmtree(settings["folder"], ignore_errors=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
