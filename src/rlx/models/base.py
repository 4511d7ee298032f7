"""What all kinds of model share: how they load, and the precision that they compute in."""

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rlx.config.sections import ModelConfig
from rlx.models import pretrained
from rlx.models.device import compute_dtype, prepare_module, to_device
from rlx.models.precision import Float32Arithmetic
from rlx.models.recurrent.mixers import hook_mixers
from rlx.models.routers import Routers
from rlx.models.stored import StoredModel
from rlx.models.weight_map import WeightMap
from rlx.records import Ints

# A WeightMap has refused or named all that this report would list, but for a conversion that fails.
logging.getLogger("transformers.modeling_utils").addFilter(
    lambda record: "LOAD REPORT" not in str(record.msg) or "CONVERSION" in str(record.msg)
)


Mixing = Literal["forked", "along paths"]


@dataclass(frozen=True)
class ShardingInfo:
    """This is what a `Model` must know when its module is spread over ranks."""

    expected: Tensor | None = None  # the `probe` of the model as it was loaded
    vocabulary: ProcessGroup | None = None  # ranks that split the head
    token_shards: int = 1  # equal parts that the tokens of a pass are cut into
    needs_forest: bool = False  # whether the module has no plain forward pass to fall back on


class NoForestError(Exception):
    """A module that `needs_forest` has failed the check at load. The message says why."""


class Model:
    """A `Model` is a transformers module together with the ways in which rlx runs it. Each kind has a subclass."""

    no_forest_reason: str | None = None  # why it cannot run over a forest of prefixes, if it cannot
    takes_forests = False
    mixing: Mixing | None = None  # how its recurrent mixers run over a forest, if it has any and they can
    mixer_sizes: frozenset[int] = frozenset()  # the numbers of channels and of heads in mixers that are forked

    def __init__(self, module: Any, config: ModelConfig, sharding: ShardingInfo | None = None) -> None:
        self.module = module
        self.sharding = sharding or ShardingInfo()
        self.device: torch.device = module.device
        self.dtype = compute_dtype(config, self.device)  # of the arithmetic; the weights may be wider
        prepare_module(module, self.device)
        self.routers = Routers(module, self.dtype, in_float32=config.router_dtype == "float32")

    @classmethod
    def auto_class_and_config(cls, config: ModelConfig) -> tuple[Any, Any]:
        """Returns transformers' auto class for this kind of model, and the config to give it."""
        raise NotImplementedError

    @classmethod
    def new_weights(cls, config: ModelConfig, blank: Any) -> list[str]:
        """Names the weights that this kind of model adds to a checkpoint that lacks them."""
        return []

    @classmethod
    def initialize_new_weights(cls, module: Any, names: Sequence[str]) -> None:
        """Give their first values to those of `new_weights` that the checkpoint lacked."""

    @classmethod
    def blank(cls, config: ModelConfig) -> Any:
        """Builds the module on the meta device."""
        auto_class, hf_config = cls.auto_class_and_config(config)
        with pretrained.loading("model.name", config.name), torch.device("meta"):
            return auto_class.from_config(hf_config, dtype=torch.float32, trust_remote_code=config.trust_remote_code)

    @classmethod
    def weight_map(cls, config: ModelConfig) -> WeightMap:
        """Matches the checkpoint to the module, and refuses it early if it would leave a weight random."""
        blank = cls.blank(config)
        return WeightMap(blank, StoredModel(config), cls.new_weights(config, blank))

    @classmethod
    def load(cls, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
        return load_module(cls.weight_map(config), device, dtype)

    @classmethod
    @torch.no_grad()
    def probe(cls, module: Any, device: torch.device) -> Tensor:
        """Returns transformers' outputs for `probe_tokens`, which rlx's way of running the module must match."""
        hook_mixers(module)  # or a CUDA kernel would be given float32, or a CPU's tensors
        native = module.config._attn_implementation
        module.set_attn_implementation("eager")  # the only one that never drops a softcap
        with Float32Arithmetic():  # in bfloat16, eager attention's own rounding would be taken for rlx's fault
            outputs = cls._native_outputs(module, torch.tensor(probe_tokens(module), dtype=torch.int64, device=device))
        module.set_attn_implementation(native)
        return gathered(outputs).float()

    @staticmethod
    def _native_outputs(module: Any, token_ids: Tensor) -> Tensor:
        return module(input_ids=token_ids, use_cache=False).logits

    def require_routes(self, key: str) -> None:
        """Make `routers.recording` usable on a model that is not sharded, or refuse the config key that needs it."""
        self.routers.check(lambda: self.probe(self.module, self.device))
        self.routers.require(key)

    def tensor(self, integers: Any) -> Tensor:
        return to_device(integers, self.device, torch.int64)

    def precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != self.module.dtype)


def load_module(weight_map: WeightMap, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    """Loads the module, always in eval mode: with dropout, the trainer would not score what was sampled."""
    stored, blank = weight_map.stored, weight_map.blank
    weight_map.name_leftovers()
    options |= {"config": blank.config, "dtype": dtype, "device_map": None if device.type == "cpu" else device}
    with pretrained.loading("model.name", stored.model.name):
        if stored.is_quantized:
            return type(blank).from_pretrained(None, state_dict=stored.tensors, **options).eval()
        module = type(blank).from_pretrained(stored.folder, **options).eval()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_cpu and not isinstance(tensor, DTensor):  # it may be a view of the file, which can be overwritten
            tensor.data = tensor.data.clone()
    return module


def loaded_dtype(module: Any, dtype: torch.dtype, name: str) -> torch.dtype:
    """Return the dtype of this parameter when transformers loads the model in `dtype`.

    Some families keep a few in float32.
    """
    patterns = module._keep_in_fp32_modules_strict or ()
    return torch.float32 if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns) else dtype


def decoder_layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the module's transformer layers. A model that comes with custom code may only name their class."""

    def marked(part: torch.nn.Module) -> list[torch.nn.Module]:
        if isinstance(part, GradientCheckpointingLayer):
            return [part]
        return [layer for child in part.children() for layer in marked(child)]

    named = getattr(module, "_no_split_modules", None) or ()
    # FSDP gives a layer a derived class, with another name.
    return marked(module) or [
        part for part in module.modules() if any(kind.__name__ in named for kind in type(part).__mro__)
    ]


def gathered(tensor: Tensor) -> Tensor:
    """Returns the full tensor, since some plans for tensor parallelism leave their outputs spread over the ranks."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def probe_tokens(module: Any) -> Ints:
    """Returns three short sequences, of which two share a prefix."""
    tokens = np.random.RandomState(0).randint(module.config.get_text_config().vocab_size, size=(3, 16))
    tokens[1, :4] = tokens[0, :4]
    return tokens.astype(np.int32)
