"""Run the official (CUDA) vLLM wheel on a CPU, for tests."""

import os


def register() -> str:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling takes longer than any test
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # the cores are shared with the policy
    return "vllm_torch_cpu.platform.TorchCpuPlatform"
