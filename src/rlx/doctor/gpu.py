"""The checks of the driver, and of the compilers that a GPU needs."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from rlx.doctor.finding import Finding
from rlx.generation.base import collectives
from rlx.models.gpu_check import require_driver, require_triton


def driver() -> Finding:
    """Checks the GPU and its driver. The details of the finding tell the other checks the device."""
    versions = _driver_versions()
    if not torch.cuda.device_count():
        details = {"device": "cpu", "collectives": collectives("cpu")}
        if not versions or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return Finding("absent", "no GPU is in sight, so the checks below use the CPU", details=details)
        remedy = "Install a build of torch for CUDA, and check CUDA_VISIBLE_DEVICES."
        return Finding("failed", f"nvidia-smi lists a GPU, and torch {torch.__version__} finds none", remedy, details)
    require_driver()
    gpu, count = torch.cuda.get_device_properties(0), torch.cuda.device_count()
    details = {"device": "cuda", "collectives": collectives("cuda"), "gpu": gpu.name, "driver": ", ".join(versions)}
    summary = (
        f"{count} x {gpu.name} with {gpu.total_memory / 2**30:.1f} GiB, driver {details['driver'] or 'unknown'}, "
        f"CUDA {torch.version.cuda}, {details['collectives']}"
    )
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return Finding("warning", f"{summary}; it has no bfloat16", "Set model.dtype=float32.", details)
    return Finding("ok", summary, details=details)


def compiler(device: str) -> Finding:
    c_compiler = shutil.which(os.environ.get("CC", "gcc")) or ("CC" not in os.environ and shutil.which("clang"))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if c_compiler and has_headers:
        return Finding("ok", f"{Path(c_compiler).name} and Python.h are there")
    summary = "Python.h is missing" if c_compiler else "there is no C compiler"
    remedy = "A GPU needs both: `apt install gcc python3-dev`, or name a compiler in CC."
    return Finding("failed" if device == "cuda" else "absent", summary, remedy)


def triton(device: str) -> Finding:
    if device != "cuda":
        return Finding("absent", "only a GPU needs it")
    require_triton()
    from triton import __version__

    return Finding("ok", f"Triton {__version__} compiled and ran a kernel")


def _driver_versions() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if result.returncode else sorted(set(result.stdout.split()))
