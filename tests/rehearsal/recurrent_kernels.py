"""Runs the real kernels of flash-linear-attention and mamba-ssm over a forest, in Triton's interpreter.

It prints the largest error of each. The interpreter has no bfloat16, so the kernels get float16.
"""

import contextlib
import importlib
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton

from rlx.models.forest import grow_forest
from rlx.models.recurrent import operations
from rlx.models.recurrent.check import ObservedRecurrence
from rlx.models.recurrent.forest import ForkedRecurrence
from rlx.models.recurrent.mixers import DELTA_SCAN, DELTA_STEP, MAMBA_SCAN, MAMBA_STEP
from rlx.models.recurrent.operations import GatedDelta, Kernel, Mamba2


class Counter(int):
    """Compiled, a loop's counter is a tensor. The interpreter leaves it an int."""

    def to(self, dtype):
        return int(self)


def load_kernels():
    """Only the packages' Triton is imported, since the rest of mamba-ssm needs a compiled extension."""
    triton.runtime.Autotuner._bench = lambda *_, **__: [0, 0, 0]
    torch.cuda.device = lambda _: contextlib.nullcontext()
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    for name in ("ssd_combined", "selective_state_update"):
        importlib.import_module(f"mamba_ssm.ops.triton.{name}")
    importlib.import_module("fla.ops.gated_delta_rule")
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops"):
            module.range = lambda *bounds: map(Counter, range(*bounds))
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=2)
    operations.on_gpu = lambda device: True


def kernels(family, package, *names):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return [Kernel(getattr(module, name), package) for name in names]


def largest_error(forest, scan, inputs):
    """The outputs and the gradients in float16 are set against those in float32, which take the plain functions."""
    results, weights = [], torch.randn(len(forest), *inputs[0].shape[1:])
    for dtype in (torch.float32, torch.float16):
        leaves = [(tensor.to(dtype) if tensor.ndim == 3 else tensor).clone().requires_grad_() for tensor in inputs]
        recurrence = ObservedRecurrence(ForkedRecurrence(forest.parents(), torch.device("cpu")))
        outputs = recurrence.scan(scan, leaves)
        (outputs * weights).sum().backward()
        results.append([outputs.detach(), *(leaf.grad for leaf in leaves)])
    with torch.no_grad():
        recurrence.check_kernels(torch.float16)  # which also takes decoding steps
    return max(float((found - expected).norm() / expected.norm()) for expected, found in zip(*results, strict=True))


if __name__ == "__main__":
    load_kernels()
    torch.manual_seed(0)
    trunk = np.arange(40)
    forest = grow_forest([np.append(trunk, np.full(length, length)).astype(np.int32) for length in (9, 14)])
    vectors, gates = torch.randn(3, len(forest), 2, 32), torch.rand(2, len(forest), 2)
    delta = GatedDelta(*kernels("qwen3_5", "fla", DELTA_SCAN, DELTA_STEP))
    print(largest_error(forest, delta, [*vectors, -0.1 * gates[0], gates[1]]))
    mamba = Mamba2(*kernels("nemotron_h", "mamba_ssm", MAMBA_SCAN, MAMBA_STEP), -torch.rand(2), torch.rand(2), 32)
    print(largest_error(forest, mamba, [vectors[0], 0.1 * gates[0], vectors[1][:, :1], vectors[2][:, :1]]))
