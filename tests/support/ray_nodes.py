"""A real Ray cluster on this machine, whose nodes each have a network namespace of their own.

A thread carries the packets between them, so that it can delay them or cut a node off without the kernel's netem.
No other address has a route.
"""

import collections
import contextlib
import fcntl
import os
import secrets
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from rlx import guardian
from rlx.process.subprocesses import quiet_ray

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 60000


class Network:
    def __init__(self, count):
        # Ray refuses to start a head at an address that any process of this machine names, in whatever namespace.
        subnet = f"10.{secrets.randbelow(256)}.{secrets.randbelow(256)}"
        self.addresses = [f"{subnet}.{index + 1}" for index in range(count)]
        self.delay = 0.0  # seconds, each way
        self.cut_off = set()  # of addresses
        self._holders, self._devices = [], {}
        for address in self.addresses:
            self._add(address)
        self._closed = False
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def inside(self, index):
        """The start of a command that runs on this node."""
        return ["nsenter", "--net", "--target", str(self._holders[index].pid)]

    def close(self):
        self._closed = True
        self._thread.join()
        for holder in self._holders:
            holder.communicate()
        for device in self._devices.values():
            os.close(device)

    def _add(self, address):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holders.append(holder := subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], **pipes))
        holder.stdout.readline()
        name, device = f"rlx{secrets.token_hex(4)}", os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
        self._devices[address] = device
        subprocess.run(["ip", "link", "set", name, "netns", str(holder.pid)], check=True)
        steps = ["link set lo up", f"address add {address}/24 dev {name}", f"link set {name} mtu {_MTU} up"]
        subprocess.run([*self.inside(-1), "ip", "-batch", "-"], input="\n".join(steps), text=True, check=True)

    def _carry(self):
        under_way = collections.deque()
        while not self._closed:
            wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
            for device in select.select(list(self._devices.values()), [], [], wait)[0]:
                packet = os.read(device, _MTU)
                ends = {socket.inet_ntoa(packet[12:16]), (target := socket.inet_ntoa(packet[16:20]))}
                if packet[0] >> 4 == 4 and target in self._devices and not ends & self.cut_off:
                    under_way.append((time.monotonic() + self.delay, self._devices[target], packet))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])


class RayNodes:
    """The first node is the head. The driver belongs there: start it with `network.inside(0)` and `variables`."""

    def __init__(self, count, variables=None):
        self.network = Network(count)
        self.address = f"{self.network.addresses[0]}:6379"
        self.variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self._environment = os.environ | quiet_ray(self._home) | self.variables | (variables or {})
        self._roots = {}

    def __enter__(self):
        try:
            self.start_missing()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(*self._roots)
        self.network.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def start_missing(self):
        """One after another, since they share a folder and would choose the same names for their sockets."""
        for index in sorted(set(range(len(self.network.addresses))) - self._roots.keys()):
            self._start(index)
            deadline = time.monotonic() + 180
            while "Ray runtime started" not in (log := (self._home / f"{index}.log").read_text()):
                assert self._roots[index].poll() is None and time.monotonic() < deadline, log
                time.sleep(0.1)

    def stop(self, *indices):
        """End these nodes as a power cut would."""
        roots = [self._roots.pop(index) for index in indices if index in self._roots]
        for root in roots:
            for process in self._below(root):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        for root in roots:
            root.communicate(timeout=60)

    def pid(self, index):
        """Of the process that all on this node descend from."""
        return self._roots[index].pid

    def pids(self):
        return [root.pid for root in self._roots.values() if root.poll() is None]

    def raylet(self, index):
        for process in self._below(self._roots[index]) if index in self._roots else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE:
                    return process
        return None

    def _below(self, root):
        return psutil.Process(root.pid).children(recursive=True) if root.poll() is None else []

    def _start(self, index):
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self._home}"]
        command = [*self.network.inside(index), sys.executable, "-P", guardian.__file__]
        command += [str(Path(sys.executable).with_name("ray")), "start", "--block", "--num-cpus=2"]
        command += [f"--node-ip-address={self.network.addresses[index]}", "--object-store-memory=300000000"]
        command += [f"--address={self.address}"] if index else head
        with (self._home / f"{index}.log").open("w") as log:
            environment = self._environment | {"PYTHONUNBUFFERED": "1"}
            self._roots[index] = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
