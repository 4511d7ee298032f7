"""A GPU made of fake tensors: they have a shape, a dtype and the device "cuda", but no values and no memory.

An operation on tensors of two devices raises, as it would on a real GPU.
"""

import contextlib
import types
import weakref
from unittest import mock

import numpy as np
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import AuxOutput, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlx.models import precision, routers
from rlx.models.attention import IMPLEMENTATION
from rlx.models.causal_lm import CausalLM

DEVICE = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=79 * 2**30,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block_optin=227 * 1024,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)


class _Idle:
    """A stream or an event. Fake work is done as soon as it is asked for, so there is nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _Idle

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return False


def pretend_h100():
    """Answer the questions that torch, transformers and rlx ask of CUDA."""
    answers = {
        "current_device": 0,
        "device_count": 1,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_properties": H100,
        "get_device_capability": (H100.major, H100.minor),
        "get_device_name": H100.name,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "_lazy_init": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    for name in ("Stream", "Event", "current_stream", "stream"):
        setattr(torch.cuda, name, _Idle)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def allow_host_reads():
    """A fake tensor reads as zeros, where it would raise."""
    FakeTensor.__float__ = lambda tensor: 0.0
    FakeTensor.numpy = lambda tensor: np.zeros(tensor.shape, np.float32)


@contextlib.contextmanager
def models_without_values(sizes, kind="causal"):
    """Inside, any model that rlx loads is a fake one of these sizes, and passes the probe."""

    def load(config, device, dtype):
        with device:
            if kind == "scalar":
                settings = transformers.AutoConfig.for_model(**sizes, num_labels=1)
                return transformers.AutoModelForSequenceClassification.from_config(settings, dtype=dtype).eval()
            settings = transformers.AutoConfig.for_model(**sizes)
            return transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()

    with (
        mock.patch.object(routers, "_fault", lambda *outputs: None),
        mock.patch.object(CausalLM, "load", load),
        mock.patch.object(CausalLM, "_examine", lambda model, _: model.module.set_attn_implementation(IMPLEMENTATION)),
        mock.patch.object(transformers.PreTrainedModel, "initialize_weights", lambda model: None),
        mock.patch.object(precision, "_is_plain_rms_norm", unset_fake_temporarily()(precision._is_plain_rms_norm)),
    ):
        yield


class _FlexKernel(torch.autograd.Function):
    """Allocates and saves what the compiled FlexAttention does."""

    @staticmethod
    def forward(ctx, query, key, value):
        output, log_weight = torch.empty_like(query), query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, log_weight)
        return output, log_weight

    @staticmethod
    def backward(ctx, *gradients):
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors[:3])


class _NormKernel(torch.autograd.Function):
    """Likewise for CUDA's fused RMS norm, which a CPU build of torch would take apart into eight operations."""

    @staticmethod
    def forward(ctx, inputs, weight):
        assert (inputs.device, inputs.dtype) == (weight.device, weight.dtype)  # or torch would not fuse it
        ctx.save_for_backward(inputs, weight, inputs.new_empty(inputs.shape[:-1], dtype=torch.float32))
        return inputs.new_empty(inputs.shape)

    @staticmethod
    def backward(ctx, gradient):
        return tuple(torch.empty_like(tensor) for tensor in ctx.saved_tensors[:2])


def replace_kernels():
    """CUDA's own kernels get stand-ins, and the rest of what rlx compiles runs as written. kernels.py compiles it."""
    plain_norm = torch.nn.functional.rms_norm

    def rms_norm(inputs, shape, weight, eps):
        return _NormKernel.apply(inputs, weight) if inputs.is_cuda else plain_norm(inputs, shape, weight, eps)

    def flex_kernel(query, key, value, score_mod, block_mask, *args, **kwargs):
        assert query.device == key.device == value.device == block_mask.kv_indices.device
        output, log_weight = _FlexKernel.apply(query, key, value)
        return output, AuxOutput(lse=log_weight)

    torch.compile = lambda function, **options: flex_kernel if function is flex_attention else function
    torch.nn.functional.rms_norm = rms_norm


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the CUDA tensors that are alive, as torch.cuda.memory_allocated would."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._sizes = {}  # by the id of a storage
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage, size):  # by which FSDP2 frees and restores a unit's gathered weights
            resize(storage, size)
            if id(storage) in self._sizes:
                self._set(id(storage), size)
            return storage

        mock.patch.object(torch.UntypedStorage, "resize_", counted_resize).start()

    def restart(self):
        """From here on, count only new tensors."""
        self._sizes.clear()
        self.now = self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here as operations on the local shards
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                storage = tensor.untyped_storage()
                if id(storage) not in self._sizes:
                    weakref.finalize(storage, self._forget, id(storage))
                self._set(id(storage), storage.nbytes())
        return result

    def _set(self, key, size):
        self.now += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.now)

    def _forget(self, key):
        self.now -= self._sizes.pop(key, 0)
