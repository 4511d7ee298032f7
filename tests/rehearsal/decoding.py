"""generation=torch decodes on the fake GPU. A CUDA graph can hold neither a read from the device nor a copy to it."""

import asyncio
from unittest import mock

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlx.config.sections import ModelConfig
from rlx.generation.torch import decode_kernel, graphs
from rlx.generation.torch.decoder import SharedPromptDecoder
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.models.causal_lm import CausalLM
from rlx.records import Request, Sampling
from tests.rehearsal import fake_gpu


class _Recording(TorchDispatchMode):
    """Notes the operations that a graph would record. Reading a fake tensor's value raises by itself."""

    def __init__(self):
        super().__init__()
        self.operations, self.with_host_tensors = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten":
            self.operations += 1
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
            if any(tensor.is_cpu and tensor.ndim for tensor in tensors) or "lift_fresh" in str(operation):
                self.with_host_tensors.append(str(operation))
        return result


def decode(sizes, tokens):
    """Two prompts with two answers each. Returns what each recorded graph held, and the shape of the last logits."""
    fake_gpu.pretend_h100()
    fake_gpu.replace_kernels()
    recordings = []

    def record(step):
        recordings.append(recording := _Recording())
        with recording, mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
            output = step()
        return lambda: output

    graphs.record = record
    decode_kernel._attend_split = decode_kernel._join_splits = mock.MagicMock()
    with FakeTensorMode(allow_non_fake_inputs=True), fake_gpu.models_without_values(sizes), torch.no_grad():
        config = ModelConfig("fake")
        model = CausalLM(CausalLM.load(config, fake_gpu.DEVICE, torch.bfloat16), config)
        logits = asyncio.run(_decode(SharedPromptDecoder(model), tokens))
    held = [{"operations": one.operations, "with_host_tensors": one.with_host_tensors} for one in recordings]
    return {"graphs": held, "logits": [*logits.shape, logits.device.type]}


async def _decode(decoder, tokens):
    answers = [
        RunningCompletion(Request(np.arange(length, dtype=np.int32), Sampling(tokens), 0))
        for length in (90, 90, 150, 150)
    ]
    for answer in answers:
        answer.begin(0, None)
    for _ in range(tokens):
        logits = decoder.next_logits(answers)
        for answer in answers:
            answer.token_ids.append(1)
    return logits
