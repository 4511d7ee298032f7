"""Any other family that Megatron-Bridge knows. Its layers are its own, so samples are packed plainly."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.bridge import AutoBridge
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models.device import compute_dtype
from rlx.models.head import TokenScores
from rlx.policy.base import WeightSelection
from rlx.policy.export import export_tensors
from rlx.policy.megatron.model import Output
from rlx.policy.megatron.optimizer import DistributedAdamW
from rlx.policy.megatron.settings import run_settings
from rlx.policy.megatron.source import complete_weight_map
from rlx.policy.scoring import score_request
from rlx.policy.storage import Storage
from rlx.records import Batch

log = logging.getLogger(__name__)


class BridgedModel:
    """This is a rank's part of a model that Megatron-Bridge builds and loads."""

    shares_prefixes = False
    routing = None  # its routers are Megatron's own

    def __init__(self, policy: PolicyConfig, model: ModelConfig, device: torch.device) -> None:
        if policy.context_parallel > 1:
            raise UserError("policy.context_parallel needs rlx's attention, which this family lacks. Use policy=fsdp.")
        self.device = device
        self.dtype = compute_dtype(model, device)
        self._multiple = 16 * policy.tensor_parallel
        self.weight_map = complete_weight_map(model, "causal")
        if self.weight_map.stored.is_quantized:
            raise UserError(f"{model.name} is quantised, and Megatron-Bridge reads its files itself. Use policy=fsdp.")
        self.weight_map.name_leftovers()
        try:
            self.bridge = AutoBridge.from_hf_pretrained(
                model.name, trust_remote_code=model.trust_remote_code, **model.config_overrides
            )
        except ValueError as error:
            raise UserError(f"Megatron-Bridge cannot load {model.name}: {first_line(error)} Use policy=fsdp.") from None
        self.config = provider = self.bridge.to_megatron_provider(load_weights=True)
        described = self.weight_map.blank.config.get_text_config()
        for name, value in run_settings(policy, model, device, described, bool(provider.num_moe_experts)).items():
            setattr(provider, name, value)
        provider.gradient_accumulation_fusion = False
        provider.finalize()
        [self.module] = provider.provide_distributed_model(wrap_with_ddp=False, mixed_precision_wrapper=None)
        log.warning("This family loads through Megatron-Bridge, and is packed without prefix sharing, which is slower.")

    def forward(self, batch: Batch) -> Output:
        sequences = [sequence for sample in batch.samples for sequence in sample.sequences]
        lengths = [len(sequence.token_ids) for sequence in sequences]
        padding = -sum(lengths) % self._multiple
        lengths[-1] += padding
        token_ids, mask = (
            torch.tensor(
                np.pad(np.concatenate([getattr(sequence, name) for sequence in sequences]), (0, padding)),
                device=self.device,
            )
            for name in ("token_ids", "loss_mask")
        )
        positions = torch.cat([torch.arange(length, device=self.device) for length in lengths])
        starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=self.device)
        packing = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=starts,
            cu_seqlens_kv=starts,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        )

        def scores(logits: Tensor) -> TokenScores:
            trained = logits[0, mask.roll(-1)].float()  # a sequence's first token is never trained
            request = score_request(batch, self.device)
            needs_all_logits = request.top_k or request.vocabulary_size or request.entropy or request.kept_sets
            if needs_all_logits or request.targets.ndim > 1:
                return request.of_logits(tensor_parallel.gather_from_tensor_model_parallel_region(trained))
            cross_entropy = tensor_parallel.vocab_parallel_cross_entropy
            return TokenScores(-cross_entropy(trained[:, None] / batch.temperature, request.targets[:, None])[:, 0])

        return (
            self.module(token_ids.long()[None], positions[None], None, packed_seq_params=packing),
            scores,
            len(token_ids) - padding,
        )


class BridgedWeights:
    """This sends, saves and exports a `BridgedModel`. Its checkpoints suit any layout, and no other backend."""

    def __init__(self, model: BridgedModel, optimizer: DistributedAdamW) -> None:
        self._model, self._optimizer = model, optimizer
        self.storage = Storage(sharded=False)

    def stream(
        self, selection: WeightSelection, senders: Collection[int] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """The bridge gives every rank the whole checkpoint, with the routers' biases."""
        named = self._model.bridge.export_hf_weights([self._model.module], cpu=False, show_progress=False)
        if selection == "checkpoint":  # rounding a router's float32 bias would change which experts it picks
            return ((name, tensor) for name, tensor in named)
        return ((name, tensor.to(self._model.dtype)) for name, tensor in named)

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        dist_checkpointing.save(self._state(loading=False), str(folder))

    def load(self, folder: Path) -> None:
        state = dist_checkpointing.load(self._state(loading=True), str(folder))
        self._model.module.load_state_dict(state["model"])
        self._optimizer.chain.load_state_dict(state["optimizer"])
        self._optimizer.set_steps(state["steps"], router_steps=state["steps"])

    def export(self, folder: Path) -> None:
        weight_map = self._model.weight_map
        loaded = weight_map.stored.tensors.keys() - weight_map.unused
        export_tensors(
            ((name, tensor) for name, tensor in self.stream("checkpoint") if name in loaded), weight_map, folder
        )

    def _state(self, *, loading: bool) -> dict[str, Any]:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"dp_cp_group": group, "distrib_optim_sharding_type": "fully_reshardable"}
        state = {"model": self._model.module.sharded_state_dict(metadata=metadata)}
        optimizer = self._optimizer.chain.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        return state | {"optimizer": optimizer, "steps": self._optimizer.steps}
