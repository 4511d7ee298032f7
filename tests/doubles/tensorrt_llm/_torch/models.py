"""Each worker holds the whole of a transformers model."""

import copy

import torch
import transformers

__all__ = ["Gemma3ForCausalLM", "LlamaForCausalLM"]


class LlamaForCausalLM(torch.nn.Module):
    """Stands for any family that loads in parts. New weights take effect once the hooks around a reload have run."""

    def __init__(self, folder, config):
        super().__init__()
        self._config, self._class = config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        self.inner = self._class.from_pretrained(folder, config=config, dtype=config.dtype)
        self.kv_scales = torch.nn.Parameter(torch.ones(1))  # a parameter that no checkpoint holds
        self._staged = None

    def pre_reload_weights(self):
        self._staged = {}

    def load_weights(self, weights, allow_partial_loading=False):
        assert allow_partial_loading, "a bucket lacks most of the weights"
        assert not any(name.endswith("experts.gate_up_proj") for name in weights), "not a checkpoint's names"
        self._staged.update(weights)

    def process_weights_after_loading(self):
        options = {"config": copy.deepcopy(self._config), "dtype": self._config.dtype, "output_loading_info": True}
        self.inner, found = self._class.from_pretrained(None, state_dict=self._staged, **options)
        assert not any(found.values()), found
        self._staged = None


class Gemma3ForCausalLM(LlamaForCausalLM):
    def load_weights(self, weights):
        self._staged = dict(weights)
