"""Compiles rlx's GPU kernels for an H100 down to machine code. That needs Triton's own compiler, and no GPU."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import torch
import torch._inductor.compile_fx
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from triton.backends.compiler import GPUTarget

from rlx.generation.torch import decode_kernel
from rlx.models.attention import LayerOptions
from rlx.models.flex_attention import FlexTreeAttention
from rlx.models.head import Head, ScoreRequest
from rlx.records import KeptSets
from tests.rehearsal import fake_gpu
from tests.rehearsal.fake_gpu import DEVICE, H100


def compile_all():
    """For each part of rlx, the name, the size and the shared memory of each kernel that it compiles."""
    binaries = []
    _target_h100()
    _compile_without_loading(binaries)
    found = {}
    for name, run in {"attention": _attention, "head": _head, "decoding": _decoding}.items():
        run()
        found[name] = [
            {"name": binary.name, "cubin": len(binary.asm["cubin"]), "shared": binary.metadata.shared}
            for binary in binaries
        ]
        binaries.clear()
    return found


def compile_wide_attention():
    """The shared memory of each fused kernel, for DeepSeek-V3's latent attention and for Qwen3.5's heads."""
    binaries = []
    _target_h100()
    _compile_without_loading(binaries)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for heads, dims in (((16, 1), (192, 192, 128)), ((2, 8), (256, 256, 256))):
            _attend(8192, heads, dims).sum().backward()
    return [binary.metadata.shared for binary in binaries if binary.name.startswith("triton_tem")]


def _attention():
    with FakeTensorMode(allow_non_fake_inputs=True):
        _attend(tokens=8192).sum().backward()


def _attend(tokens, query_heads=(8, 4), dims=(128, 128, 128)):
    """By default with Qwen3-8B's heads."""
    ends, positions = (torch.zeros(tokens, dtype=torch.int64, device=DEVICE) for _ in range(2))
    query, key, value = (
        torch.empty(*heads, tokens, dim, dtype=torch.bfloat16, device=DEVICE, requires_grad=torch.is_grad_enabled())
        for heads, dim in zip((query_heads, query_heads[:1], query_heads[:1]), dims, strict=True)
    )
    return FlexTreeAttention(ends, positions)(query, key, value, LayerOptions(scale=128**-0.5))


def _head():
    with FakeTensorMode(allow_non_fake_inputs=True), DEVICE:
        head = Head(torch.nn.Linear(1024, 32768, bias=False))
        hidden = torch.empty(4096, 1024, dtype=torch.bfloat16, requires_grad=True)
        head.logprobs(hidden, torch.zeros(4096, dtype=torch.int64), temperature=0.7).sum().backward()
        kept_sets = KeptSets.of([range(3)] * 4096)
        request = ScoreRequest(torch.zeros(4096, dtype=torch.int64), 0.7, entropy=True, kept_sets=kept_sets)
        sum(head.score(hidden, request).tensors().values()).sum().backward()


def _decoding():
    """A usual model, and one with the widest heads and every option. Triton reads only the tensors' types."""
    every_option = LayerOptions(scale=0.1, window=512, softcap=30.0, sinks=torch.zeros(8))
    for dim, options in ((128, LayerOptions(scale=0.1)), (256, every_option)):
        query, key = (torch.zeros(*heads, 3, dim, dtype=torch.bfloat16) for heads in ((2, 4), (2,)))
        cache, indices = [torch.zeros(3, 2, 256, dim, dtype=torch.bfloat16)] * 2, torch.zeros(3, dtype=torch.int64)
        decode_kernel.decode_attention(query, key, key, cache, cache, indices, indices, indices, options)


def recompute_on_another_thread(lengths):
    """As Megatron recomputes: a layer runs without gradients, and again with them on autograd's own thread.

    Returns how many variants dynamo compiled. It raises if it reaches its limit.
    """
    fake_gpu.pretend_h100()
    graphs, mode = [], FakeTensorMode(allow_non_fake_inputs=True)

    def count(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def attend(tokens, with_gradients):
        with mode, torch.set_grad_enabled(with_gradients):
            _attend(tokens)

    torch.compile = functools.partial(torch.compile, backend=count)
    with ThreadPoolExecutor(1) as forward, ThreadPoolExecutor(1) as backward:
        for tokens in lengths:
            forward.submit(attend, tokens, False).result()
            backward.submit(attend, tokens, True).result()
    return len(graphs)


def _target_h100():
    fake_gpu.pretend_h100()
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    for interface in (CudaInterface, CudaInterface.Worker):
        interface.get_device_properties = staticmethod(lambda device=None: H100)
        interface.current_device = staticmethod(lambda: 0)
    CudaInterface.is_available = CudaInterface.is_bf16_supported = staticmethod(lambda *args, **kwargs: True)
    torch.utils._triton.has_triton = torch._inductor.scheduler.has_triton = lambda: True
    torch.utils._triton.triton_hash_with_backend = lambda: "rehearsal"
    torch._inductor.runtime.triton_helpers.set_driver_to_gpu = lambda: None
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def _compile_without_loading(binaries):
    """From here on, each kernel is added to `binaries` and not launched. A compiled graph runs on fake tensors."""

    def precompile(autotuner, *args, **kwargs):
        binaries.append(autotuner._precompile_config(autotuner.configs[0]).kernel)

    def lower(graph, inputs):
        mode = detect_fake_mode(inputs)
        # Set here, since a setting belongs to a thread, and a backward graph is compiled on autograd's.
        settings = inductor_config.patch(compile_threads=1, use_static_cuda_launcher=False)
        with settings, V.set_fake_mode(mode), DebugContext(), unset_fake_temporarily():
            lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                lowering.compile_to_module()
        return make_boxed_func(graph.forward)

    class CompileOnly:
        def __init__(self, kernel):
            self._kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **kwargs: binaries.append(self._kernel.warmup(*args, grid=grid, **kwargs))

    decode_kernel._attend_split = CompileOnly(decode_kernel._attend_split)
    decode_kernel._join_splits = CompileOnly(decode_kernel._join_splits)
    CachingAutotuner.precompile = precompile
    backend = aot_autograd(fw_compiler=lower, decompositions=select_decomp_table())
    torch.compile = functools.partial(torch.compile, backend=backend)
