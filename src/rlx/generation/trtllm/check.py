"""Holds rlx's calls against the installed TensorRT-LLM, with no GPU and no model. `make check-trtllm` runs it.

It builds the real argument objects and reads the real signatures. It says nothing about kernels, CUDA IPC or NCCL.
"""

import inspect
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from rlx.config.engines import TrtllmConfig
from rlx.config.sections import ModelConfig
from rlx.errors import first_line
from rlx.generation.base import DeviceSharing
from rlx.generation.trtllm import arguments
from rlx.generation.trtllm.engine import TrtllmEngine
from rlx.process.link import Launch
from rlx.records import Sampling

_WORKERS = "tensorrt_llm.executor.ray.gpu_worker"
_LOADER = "tensorrt_llm._torch.pyexecutor.model_loader:ModelLoader"
# Each method that rlx calls, with the number of its positional arguments and the names of the others.
_CALLS: dict[str, tuple[int, tuple[str, ...]]] = {
    "tensorrt_llm:AsyncLLM.setup_async": (0, ()),
    "tensorrt_llm:AsyncLLM.generate_async": (2, ()),
    "tensorrt_llm:AsyncLLM.collective_rpc": (1, ("args",)),
    "tensorrt_llm:AsyncLLM.release": (1, ()),
    "tensorrt_llm:AsyncLLM.resume": (1, ()),
    "tensorrt_llm:AsyncLLM.shutdown": (0, ()),
    "tensorrt_llm.llmapi:RequestOutput.abort": (0, ()),
    "tensorrt_llm.llmapi:RequestOutput.aborted": (0, ()),
    "tensorrt_llm.llmapi.rlhf_utils:WorkerExtension.reset_prefix_cache": (0, ()),
    "tensorrt_llm.llmapi.rlhf_utils:WorkerExtension.finalize_weight_update": (0, ()),
    "tensorrt_llm._torch.pyexecutor.py_executor:PyExecutor.control_action": (0, ("drain",)),
    f"{_LOADER}.begin_update_weights": (0, ()),
    f"{_LOADER}.reload": (2, ("allow_partial_loading",)),
    f"{_LOADER}.abort_update_weights": (0, ()),
}


def _check_llm_arguments(sharing: DeviceSharing, **settings: Any) -> None:
    from tensorrt_llm.llmapi.llm_args import TorchLlmArgs

    with tempfile.TemporaryDirectory() as folder:
        config = TrtllmConfig(
            engine_args={"trtllm": {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}}, **settings
        )
        engine = TrtllmEngine(config, model=ModelConfig(name=folder), device="cuda", sharing=sharing)
        engine.max_seq_len = 4096
        # AsyncLLM adds the orchestrator. Without gpus_per_node, the class would count this machine's GPUs.
        TorchLlmArgs(**arguments.llm_arguments(engine), orchestrator_type="ray", gpus_per_node=8)


def _check_sampling() -> None:
    arguments.sampling_parameters(Sampling(8, 0.0), 0)
    arguments.sampling_parameters(Sampling(8, 0.7, top_p=0.9, top_k=5, stop=("a",), stop_token_ids=frozenset({2})), 1)


def _check_memory_tags() -> None:
    if missing := {arguments.CACHE_TAG, arguments.WEIGHTS_TAG} - set(arguments.memory_tags()):
        raise LookupError(f"ExecutorMemoryType has no {min(missing)}")


def _check_extension() -> None:
    """This is how a worker takes the extension, and it refuses names that clash."""
    inject = pkgutil.resolve_name(f"{_WORKERS}:RayWorkerWrapper._inject_worker_extension")
    inject(pkgutil.resolve_name(f"{_WORKERS}:RayGPUWorker"), arguments.EXTENSION)
    pkgutil.resolve_name(f"{_WORKERS}:RayWorkerWrapper.report_device_id")  # by which rlx tells that a worker lives


def _check_call(method: str, positional: int, keywords: tuple[str, ...]) -> None:
    inspect.signature(pkgutil.resolve_name(method)).bind("self", *[None] * positional, **dict.fromkeys(keywords))


def _list_families() -> str:
    from tensorrt_llm._torch import models

    from rlx.generation.trtllm.extension import loads_in_buckets

    names = sorted(name for name in models.__all__ if name.endswith("ForCausalLM") and not name.startswith("Auto"))
    updatable = [name for name in names if loads_in_buckets(getattr(models, name))]
    others = [name for name in names if name not in updatable]
    return f"rlx can train {', '.join(updatable) or 'none'}. It can only evaluate {', '.join(others) or 'none'}."


def main() -> int:
    checks: dict[str, Callable[[], str | None]] = {
        "the arguments of an engine that sleeps": partial(
            _check_llm_arguments, DeviceSharing(colocated=True, sleeps=True)
        ),
        "the arguments of an engine with experts on two GPUs": partial(
            _check_llm_arguments, DeviceSharing(), tensor_parallel=2, expert_parallel=True
        ),
        "the sampling parameters": _check_sampling,
        "the memory tags": _check_memory_tags,
        "the worker extension": _check_extension,
        **{method.partition(":")[2]: partial(_check_call, method, *call) for method, call in _CALLS.items()},
        "the model families": _list_families,
    }
    variables = Launch("check").environment() | {"TRTLLM_NO_USAGE_STATS": "1"}  # an engine's, without MPI's or Slurm's
    os.environ.clear()
    os.environ.update(variables)
    try:
        import tensorrt_llm
    except Exception as error:
        traceback.print_exc()
        print(f"error: tensorrt_llm does not import: {first_line(error)}. Run `make trtllm`.", file=sys.stderr)
        return 1
    print(f"TensorRT-LLM {tensorrt_llm.__version__}")
    failures = 0
    for name, check in checks.items():
        try:
            detail = check()
        except Exception as error:
            failures += 1
            print(f"FAILED  {name}: {type(error).__name__}: {error}")
        else:
            print(f"ok      {name}: {detail}" if detail else f"ok      {name}")
    if failures:
        print(
            f"error: {failures} of {len(checks)} checks failed. Use the version that `make trtllm` builds; "
            "if this is that version, report the lines above.",
            file=sys.stderr,
        )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
