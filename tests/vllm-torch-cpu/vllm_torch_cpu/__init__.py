"""Run the official (CUDA) vLLM wheel on a CPU, for tests."""

import logging
import os


def register() -> str:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling takes longer than any test
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # the cores are shared with the policy
    logging.getLogger("vllm.v1.worker.cpu_worker").setLevel(logging.ERROR)  # or it warns at every sleep
    return "vllm_torch_cpu.platform.TorchCpuPlatform"
