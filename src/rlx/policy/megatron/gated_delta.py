"""Qwen3.5's gated delta layer. Megatron's own cannot fork its state, and so cannot run over a forest."""

import sys
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu, softplus

from rlx.models.recurrent.check import ObservedRecurrence
from rlx.models.recurrent.forest import ForkedRecurrence
from rlx.models.recurrent.mixers import CONVOLUTION, DELTA_SCAN, DELTA_STEP
from rlx.models.recurrent.operations import Convolution, GatedDelta, Kernel, Recurrence
from rlx.policy.megatron.layers import ForestParams, ParallelLinears

_PROBE_TOKENS = 32


class GatedDeltaLayer(nn.Module):
    """This takes the place of a layer's attention, and computes what `blank`, transformers' module for it, does.

    Tensor parallelism splits the key heads. Each has its query, key, values and gates side by side in the weights.
    """

    def __init__(self, config: Any, blank: Any, linears: ParallelLinears, **_: Any) -> None:
        super().__init__()
        self._heads = heads = blank.num_k_heads // config.tensor_model_parallel_size
        self._values_per_key = values = blank.num_v_heads // blank.num_k_heads
        self._convolved = [blank.head_k_dim, blank.head_k_dim, values * blank.head_v_dim]  # of one key head
        self._widths = [sum(self._convolved), values * blank.head_v_dim, values, values]
        self._activation, self._eps = blank.activation, blank.layer_norm_epsilon
        functions = vars(sys.modules[type(blank).__module__])
        self._convolution_kernel = Kernel(functions[CONVOLUTION], "causal_conv1d")
        self._scan = GatedDelta(Kernel(functions[DELTA_SCAN], "fla"), Kernel(functions[DELTA_STEP], "fla"))

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        self.in_proj = linears.by_outputs(config, config.hidden_size, blank.num_k_heads * sum(self._widths))
        self.conv_weight = parameter(heads * sum(self._convolved), blank.conv_kernel_size)
        self.A_log = parameter(heads, values)  # Megatron would spare a vector from weight decay, and fsdp does not
        self.dt_bias = parameter(heads * values)
        self.norm_weight = parameter(blank.head_v_dim)
        self.out_proj = linears.by_inputs(config, blank.value_dim, config.hidden_size)

    def forward(self, hidden: Tensor, *, packed_seq_params: ForestParams, **_: Any) -> tuple[Tensor, None]:
        """Takes and returns [tokens, 1, hidden], as Megatron's attention does, and with it no bias."""
        assert packed_seq_params.recurrence
        mixed = self._mix(self.in_proj(hidden)[0][:, 0], packed_seq_params.recurrence)
        return self.out_proj(mixed[:, None])[0], None

    @torch.no_grad()
    def check_kernels(self) -> None:
        """Holds the installed kernels to the plain functions, and says if a GPU has none."""
        weight = self.conv_weight
        projected = np.random.default_rng(0).normal(size=(_PROBE_TOKENS, self._heads * sum(self._widths)))
        observed = ObservedRecurrence(ForkedRecurrence(np.arange(_PROBE_TOKENS) - 1, weight.device))
        self._mix(torch.tensor(projected, dtype=torch.float32, device=weight.device), observed)
        observed.check_kernels(weight.dtype)

    def _mix(self, projected: Tensor, recurrence: Recurrence) -> Tensor:
        """Turns the output of `in_proj` into the input of `out_proj`, both [tokens, ...]."""
        inputs, gate, write, decay = projected.unflatten(1, (self._heads, -1)).split(self._widths, -1)
        convolution = Convolution(self._convolution_kernel, self.conv_weight, None, self._activation)
        convolved = recurrence.convolve(convolution, inputs.flatten(1)).unflatten(1, (self._heads, -1))
        query, key, value = convolved.split(self._convolved, -1)
        query, key = (tensor.repeat_interleave(self._values_per_key, 1) for tensor in (query, key))
        value, gate = (tensor.reshape(len(tensor), -1, len(self.norm_weight)) for tensor in (value, gate))
        log_decay = -self.A_log.flatten().float().exp() * softplus(decay.flatten(1).float() + self.dt_bias)
        output = recurrence.scan(self._scan, [query, key, value, log_decay, write.flatten(1).sigmoid()])

        # The heads of all ranks share the norm's weight, so its gradient is a sum over the ranks.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight)
        normalized = weight * rms_norm(output.float(), weight.shape, None, self._eps).to(projected.dtype)
        return (normalized * silu(gate.float())).to(projected.dtype).flatten(1)
