import inspect

import transformers

from tensorrt_llm._torch import models


class ModelLoader:
    _updating = False

    def load(self, arguments):
        """The argument `dtype` plays no part: the checkpoint's config decides, unless `model_kwargs` changes it."""
        config = transformers.AutoConfig.from_pretrained(arguments.model, **arguments.model_kwargs or {})
        return getattr(models, config.architectures[0], models.LlamaForCausalLM)(arguments.model, config)

    def begin_update_weights(self):
        self._updating = True

    def reload(self, model, weights, allow_partial_loading=False):
        assert self._updating, "the weight mapper has no update in progress"
        if "allow_partial_loading" in inspect.getfullargspec(model.load_weights).args:
            model.load_weights(weights, allow_partial_loading=allow_partial_loading)
        else:
            assert not allow_partial_loading, "allow_partial_loading is not supported for this model"
            model.load_weights(weights)

    def finalize_update_weights(self):
        self._updating = False

    def abort_update_weights(self):
        self._updating = False
