"""Tensor and sequence parallelism for any transformers model that declares a plan for it.

Parameters are DTensors, and the model computes on their local parts. Each block of a layer, its attention or its MLP,
takes all the tokens and gives a partial sum, so ranks talk only at its two ends. Whatever a block holds that is not
split (a norm of the heads, a router, half of a LoRA pair) thereby gets a partial gradient, which FSDP adds up.
A recurrent mixer is not split: each rank computes all of it, and gives an equal part of the sum.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from rlx.errors import UserError
from rlx.models.recurrent.mixers import hook_mixers
from rlx.policy.parameters import Slot, replaced, slots

_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_EXPERTS = ("moe_tp_experts", "ep_dispatch_experts")
_TOKENS = 1  # the axis, in [1, tokens, hidden]


class TensorParallel:
    """This is one rank's part in the tensor parallelism of a module."""

    def __init__(self, module: Any, layers: list[nn.Module], mesh: DeviceMesh, sequence: bool) -> None:
        """Rewires the forward passes. The parameters must then go through `distribute`."""
        self._mesh, self._size, self._rank = mesh, mesh.size(), mesh.get_local_rank()
        self._between: Placement = Shard(_TOKENS) if sequence else Replicate()  # of the activations between blocks
        self._axes: dict[Slot, int] = {}
        self._partial: set[Slot] = set()
        self._added: set[Slot] = set()  # biases, which every rank adds to its partial sum
        names = {part: re.sub(r"\.\d+(?=\.|$)", ".*", name) for name, part in module.named_modules()}
        plan = _plan(module)
        mixers = hook_mixers(module)  # first, so that one which runs along paths is given all the tokens
        whole = {part for mixer in mixers for part in mixer.modules()}
        styles = {part: plan[name] for part, name in names.items() if name in plan and part not in whole}
        for layer in layers:
            blocks = [block for block in layer.children() if styles.keys() & set(block.modules())]
            if not blocks:
                raise self._refusal(module, "transformers has no plan for it")
            for block in blocks:
                for part in styles.keys() & set(block.modules()):
                    self._split(module, part, styles[part])
                self._partial.update(slots(block))
                _wrap(block, self._enter, self._leave)
            for mixer in (part for part in layer.modules() if part in mixers):
                self._partial.update(slots(mixer))
                _wrap(mixer, self._enter, lambda hidden: self._leave(hidden / self._size))
            if sequence:
                self._partial.update(slots(layer))
            layer.forward = partial(self._run_locally, slots(layer), layer.forward)
        if sequence:
            _wrap(layers[0], before=partial(self._move, Replicate(), self._between))
            _wrap(layers[-1], after=partial(self._move, self._between, Replicate()))
        self.splits_vocabulary = self._split_vocabulary(module.get_input_embeddings(), module.get_output_embeddings())

    def distribute(self, slot: Slot, tensor: Tensor) -> DTensor:
        """Shards or replicates a full tensor that every rank has."""
        axis = self._axes.get(slot)
        if axis is not None and tensor.shape[axis] % self._size:
            raise UserError(
                f"policy.tensor_parallel={self._size} does not divide a weight of shape {tuple(tensor.shape)} in "
                f"{type(slot[0]).__name__}. Choose a size that does."
            )
        return distribute_tensor(tensor, self._mesh, [Replicate() if axis is None else Shard(axis)], src_data_rank=None)

    def local(self, chosen: list[Slot]) -> AbstractContextManager[None]:
        """Returns a context in which the model finds plain local tensors in these slots."""

        def convert(slot: Slot, tensor: Any) -> Tensor:
            summed = slot in self._partial and slot not in self._axes
            part = tensor.to_local(grad_placements=[Partial()] if summed else None)
            return part / self._size if slot in self._added else part

        return replaced(chosen, convert)

    def has_partial_gradient(self, part: nn.Module) -> bool:
        return not self._partial.isdisjoint(slots(part))

    def _run_locally(self, chosen: list[Slot], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.local(chosen):
            return forward(*args, **kwargs)

    def _split(self, module: Any, part: Any, style: str) -> None:
        linears = {name: layer for name, layer in part.named_modules() if isinstance(layer, nn.Linear)}
        if style == "colwise" and linears:
            split = [layer for name, layer in linears.items() if "lora_A" not in name]
            self._axes.update((slot, 0) for layer in split for slot in slots(layer))
        elif style == "rowwise" and linears:
            split = [layer for name, layer in linears.items() if "lora_B" not in name]
            self._axes.update(((layer, "weight"), 1) for layer in split)
            self._added.update((layer, "bias") for layer in split)
        elif style in _EXPERTS and linears:
            raise UserError("policy.tensor_parallel cannot split experts that have LoRA. Set model.lora.targets.")
        elif style in _EXPERTS:  # each rank keeps some experts whole
            self._axes.update((slot, 0) for slot in slots(part))
            part.num_experts //= self._size
            part._is_expert_parallel = True
            part.forward = partial(self._local_experts, part.num_experts, part.forward)
        elif style not in _REPLICATED:
            raise self._refusal(module, f"rlx does not know the style {style} of its plan")

    def _local_experts(self, count: int, forward: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        is_local = chosen // count == self._rank
        experts = torch.where(is_local, chosen % count, count)  # `count` stands for none
        return forward(hidden, experts, weights * is_local)

    def _split_vocabulary(self, embedding: Any, head: Any) -> bool:
        plain = isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)
        if not plain or embedding.num_embeddings != head.out_features or head.out_features % self._size:
            return False
        shard_size = head.out_features // self._size
        first = self._rank * shard_size
        padding = embedding.padding_idx
        forward = embedding.forward
        embedding.padding_idx = padding - first if padding is not None and 0 <= padding - first < shard_size else None

        def look_up(ids: Tensor) -> Tensor:
            is_local = ids // shard_size == self._rank
            return self._move(
                Partial(), Replicate(), forward(torch.where(is_local, ids - first, 0)) * is_local[..., None]
            )

        embedding.forward = look_up
        self._axes.update((slot, 0) for slot in [*slots(embedding), *slots(head)])
        return True

    def _enter(self, hidden: Tensor) -> Tensor:
        return self._move(self._between, Replicate(), hidden, gradient=[Partial()])

    def _leave(self, hidden: Tensor) -> Tensor:
        return self._move(Partial(), self._between, hidden)

    def _move(self, source: Placement, target: Placement, tensor: Tensor, gradient: Any = None) -> Tensor:
        spread = DTensor.from_local(tensor, self._mesh, [source], run_check=False)
        return spread.redistribute(placements=[target]).to_local(grad_placements=gradient)

    def _refusal(self, module: Any, reason: str) -> UserError:
        return UserError(
            f"policy.tensor_parallel={self._size} cannot split {type(module).__name__}: {reason}. "
            "Set it to 1; policy.workers shards any model."
        )


def _plan(module: Any) -> dict[str, str]:
    """Return the style of each part that is split.

    Later releases of transformers name the experts in a plan of their own.
    """
    expert_plan = getattr(module, "ep_plan", None) or {}
    return module.tp_plan | {name: style for name, style in expert_plan.items() if style in _EXPERTS}


def _wrap(
    module: Any, before: Callable[[Tensor], Tensor] | None = None, after: Callable[[Tensor], Tensor] | None = None
) -> None:
    """Change the hidden states on their way into the module and out of it."""
    plain = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if before and args:
            args = (before(args[0]), *args[1:])
        elif before:
            kwargs["hidden_states"] = before(kwargs["hidden_states"])
        output = plain(*args, **kwargs)
        if not after:
            return output
        return (after(output[0]), *output[1:]) if isinstance(output, tuple) else after(output)

    module.forward = forward
