"""Methods that TensorRT-LLM mixes into each of its workers. Their names must be none of the worker's own."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from tensorrt_llm.llmapi.rlhf_utils import WorkerExtension

from rlx.generation.receiving import Receipt, Receiver, digest


class Extension(WorkerExtension):  # type: ignore[misc]
    """This is rlx's worker extension. It follows the steps of `update_weights`, which takes only CUDA IPC handles."""

    @cached_property
    def rlx_receiver(self) -> Receiver:
        return Receiver()

    def rlx_unsupported_reason(self) -> str | None:
        model = self.engine.model_engine.model
        if not loads_in_buckets(type(model)):
            return (
                f"generation=trtllm cannot update the weights of {type(model).__name__}, which TensorRT-LLM loads only "
                "as a whole. Use generation=vllm or sglang. `make check-trtllm` lists the families that it can update."
            )
        if any("_orig_mod" in name for name, _ in model.named_parameters()):
            return (
                "generation=trtllm cannot update a model under torch.compile, whose renamed weights TensorRT-LLM "
                "would skip. Remove generation.engine_args.trtllm.torch_compile_config."
            )
        return None

    def rlx_keep_constants(self) -> None:
        """A sleep discards all parameters, and some small ones, such as the cache's scales, are in no checkpoint."""
        with _between_passes(self.engine) as engine:
            vectors = ((name, tensor) for name, tensor in engine.model.named_parameters() if tensor.ndim <= 1)
            self._rlx_constants = {name: tensor.detach().to("cpu", copy=True) for name, tensor in vectors}

    def rlx_restore_constants(self) -> None:
        with _between_passes(self.engine) as engine:
            for name, values in self._rlx_constants.items():
                engine.model.get_parameter(name).data.copy_(values)

    def rlx_begin(self) -> None:
        with _between_passes(self.engine) as engine:
            engine.model_loader.begin_update_weights()
            for module in engine.model.modules():
                # Only some kinds of module have this hook, and a module of another pipeline stage has no weights.
                if hasattr(module, "pre_reload_weights") and not getattr(module, "_weights_removed", False):
                    module.pre_reload_weights()

    def rlx_receive(self, messages: list[str]) -> Receipt:
        with _between_passes(self.engine) as engine:
            return self.rlx_receiver.receive(
                messages[self.device_id],  # Ray gives the ranks their GPUs in any order
                _device(engine),
                lambda pairs: engine.model_loader.reload(engine.model, dict(pairs), allow_partial_loading=True),
            )

    def rlx_abandon(self) -> None:
        with _between_passes(self.engine) as engine:
            engine.model_loader.abort_update_weights()

    def rlx_end(self) -> int:
        with _between_passes(self.engine) as engine:
            self.finalize_weight_update()
            found = digest(engine.model)
        torch.cuda.empty_cache()  # the cache is about to need the memory that the buckets took
        return found


def loads_in_buckets(model_class: Any) -> bool:
    """Return the test that TensorRT-LLM's loader makes before it takes a part of a checkpoint."""
    return "allow_partial_loading" in inspect.getfullargspec(model_class.load_weights).args


@contextmanager
def _between_passes(executor: Any) -> Iterator[Any]:
    engine = executor.model_engine
    stream = torch.get_device_module(_device(engine))
    with executor.control_action(drain=True):
        stream.synchronize()  # a forward pass may still be running
        try:
            yield engine
        except Exception:
            engine.model_loader.abort_update_weights()
            raise
        stream.synchronize()


def _device(engine: Any) -> torch.device:
    return next(engine.model.parameters()).device
