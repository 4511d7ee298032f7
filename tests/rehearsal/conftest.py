"""Rehearsals run rlx's CUDA paths where there is no GPU. They change torch for good, so each has its own process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

_CHILD = """
import ctypes, importlib, json, sys
library, module, function, arguments, result = sys.argv[1:]
if library:
    ctypes.CDLL(library)
found = getattr(importlib.import_module(module), function)(**json.loads(arguments))
with open(result, "w") as file:
    json.dump(found, file)
"""


@pytest.fixture(scope="session")
def cuda_guard(tmp_path_factory):
    """The path of cuda_guard.cpp as a library. Empty for a CUDA build of torch, which has a guard of its own."""
    if torch.backends.cuda.is_built():
        return ""
    library, installed = tmp_path_factory.mktemp("guard") / "cuda_guard.so", Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("cuda_guard.cpp"), "-o", library]
    command += [f"-I{installed}/include", f"-L{installed}/lib", f"-Wl,-rpath,{installed}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    return str(library)


@pytest.fixture(scope="session")
def rehearse(cuda_guard, tmp_path_factory):
    """Calls MODULE.FUNCTION of this folder in a child process. The arguments and the result travel as JSON."""

    def call(name, **arguments):
        (module, function), folder = name.split("."), tmp_path_factory.mktemp("rehearsal")
        words = [cuda_guard, f"tests.rehearsal.{module}", function, json.dumps(arguments), "result.json"]
        caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, *words],
            cwd=folder,
            env=os.environ | caches,
            capture_output=True,
            text=True,
            check=False,
        )
        assert child.returncode == 0, child.stderr[-6000:]
        return json.loads((folder / "result.json").read_text())

    return call
