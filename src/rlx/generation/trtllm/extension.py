"""Methods that TensorRT-LLM mixes into each of its workers. Their names must be none of the worker's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensorrt_llm.llmapi.rlhf_utils import WorkerExtension

from rlx.generation.receiving import digest, receive


class Extension(WorkerExtension):  # type: ignore[misc]
    """Its own update takes CUDA IPC handles only. Hooks that some versions lack are called where they exist."""

    def rlx_begin(self) -> None:
        with _between_passes(self.engine) as engine:
            if hasattr(self, "begin_weight_update"):  # which also undoes torch.compile
                self.begin_weight_update()
                return
            _hook(engine.model_loader, "begin_update_weights")
            for module in _loaded(engine.model):
                _hook(module, "pre_reload_weights")

    def rlx_receive(self, messages: list[str]) -> dict[str, int]:
        with _between_passes(self.engine) as engine:
            return receive(
                messages[self.device_id],  # Ray gives the ranks their GPUs in any order
                _device(engine),
                lambda pairs: engine.model_loader.reload(engine.model, dict(pairs), allow_partial_loading=True),
            )

    def rlx_end(self) -> int:
        with _between_passes(self.engine) as engine:
            if hasattr(self, "finalize_weight_update"):
                self.finalize_weight_update()
            else:
                _hook(engine.model_loader, "finalize_update_weights")
                for module in _loaded(engine.model):
                    _hook(module, "process_weights_after_loading")
                    _hook(module, "post_load_weights")
            _hook(self, "finish_weight_update")
            return digest(engine.model)


@contextmanager
def _between_passes(executor: Any) -> Iterator[Any]:
    engine = executor.model_engine
    stream = torch.get_device_module(_device(engine))
    with executor.control_action(drain=True):
        stream.synchronize()  # a forward pass may still be running
        try:
            yield engine
        except Exception:
            _hook(engine.model_loader, "abort_update_weights")
            raise
        stream.synchronize()


def _device(engine: Any) -> torch.device:
    return next(engine.model.parameters()).device


def _loaded(model: Any) -> list[Any]:
    return [module for module in model.modules() if not getattr(module, "_weights_removed", False)]


def _hook(owner: Any, name: str) -> None:
    if hasattr(owner, name):
        getattr(owner, name)()
