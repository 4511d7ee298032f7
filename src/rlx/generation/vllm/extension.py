"""Methods that vLLM mixes into each of its workers. Their names must be none of the worker's own."""

from functools import cached_property
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from rlx.generation.receiving import Receipt, Receiver, digest


class Extension:
    """This is rlx's worker extension, which loads new weights in a reload.

    Between the start and the finish of a reload, vLLM repacks and quantises each layer as it did at first.
    """

    @cached_property
    def rlx_receiver(self) -> Receiver:
        return Receiver()

    def rlx_begin(self: Any) -> None:
        with set_current_vllm_config(self.vllm_config), self.device:
            start_reload(self.model_runner.get_model())

    def rlx_receive(self: Any, messages: list[str]) -> Receipt:
        def load(pairs: list[Any]) -> None:
            with set_current_vllm_config(self.vllm_config), self.device:
                self.model_runner.get_model().load_weights(pairs)

        return self.rlx_receiver.receive(messages[self.rank], self.device, load)

    def rlx_end(self: Any) -> int:
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config), self.device:
            finish_reload(model, self.model_config, self.device)
        found = digest(model)
        torch.cuda.empty_cache()  # the cache is about to need the memory that the buckets took
        return found
