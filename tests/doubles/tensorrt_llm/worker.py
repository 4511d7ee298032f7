"""A worker, here a thread's object with the whole model. Its insides are those that NeMo-RL relies on too."""

import contextlib
import copy
import threading
import time
from types import SimpleNamespace

import torch
import transformers

from tensorrt_llm.llmapi.llm_args import ExecutorMemoryType

_LOADING = threading.Lock()  # transformers patches torch while it loads


class Model(torch.nn.Module):
    """Holds a checkpoint's tensors. New ones take effect only once the hooks around a reload have run."""

    def __init__(self, arguments):
        super().__init__()
        self._config = transformers.AutoConfig.from_pretrained(arguments["model"], **arguments["model_kwargs"] or {})
        self._dtype, self._class = (
            getattr(torch, arguments["dtype"]),
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self._config)],
        )
        self.inner = self._class.from_pretrained(arguments["model"], config=self._config, dtype=self._dtype)
        self._staged = None

    def pre_reload_weights(self):
        self._staged = {}

    def process_weights_after_loading(self):
        options = {"config": copy.deepcopy(self._config), "dtype": self._dtype, "output_loading_info": True}
        with _LOADING:
            self.inner, found = self._class.from_pretrained(None, state_dict=self._staged, **options)
        assert not any(found.values()), found
        self._staged = None


class Loader:
    def reload(self, model, weights, allow_partial_loading=False):
        assert allow_partial_loading, "a bucket lacks most of the weights"
        assert not any(name.endswith("experts.gate_up_proj") for name in weights), "not a checkpoint's names"
        model._staged.update(weights)


class Executor:
    def __init__(self, arguments):
        self.model_engine = SimpleNamespace(model=Model(arguments), model_loader=Loader())
        self._running, self._in_control, self._released = 0, False, set()
        self._prefixes = {}  # by first tokens: the model that filled the cache, or None if its blocks were discarded

    @contextlib.contextmanager
    def control_action(self, *, drain=True):
        assert not self._in_control, "a draining method inside a control action would never return"
        while drain and self._running:
            time.sleep(0.005)
        self._in_control = True
        try:
            yield
        finally:
            self._in_control = False

    def reset_prefix_cache(self):
        self._prefixes.clear()

    def _model_for(self, prompt_ids):
        assert not self._released, "the engine's memory is released"
        model = self._prefixes.setdefault(tuple(prompt_ids[:8]), self.model_engine.model.inner)
        assert model is not None, "the reuse index points at discarded blocks"
        return model


class Worker:
    def __init__(self, arguments, device_id):
        self.engine, self.device_id, self._arguments = Executor(arguments), device_id, arguments

    def report_device_id(self):
        return "GPU-0"

    def sleep(self, sleep_tags):
        if self._arguments["sleep_config"] is None:
            raise ValueError("Sleep feature is not enabled")
        with self.engine.control_action():
            self.engine._released |= {ExecutorMemoryType(tag) for tag in sleep_tags}
            self.engine._prefixes = dict.fromkeys(self.engine._prefixes)

    def wakeup(self, wakeup_tags):
        self.engine._released -= {ExecutorMemoryType(tag) for tag in wakeup_tags}

    def shutdown(self):
        self.engine = None
