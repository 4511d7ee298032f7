"""A loss and its plain gradient, and training ranks that many tests can share."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemReader, load
from torch.nn.modules.module import register_module_forward_pre_hook

from rlx.cluster.nodes import LOOPBACK
from rlx.config.build import build
from rlx.config.policies import PolicyConfig
from rlx.config.schema import GROUPS
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.models.base import decoder_layers
from rlx.policy.client import PolicyClient
from rlx.policy.parameters import local
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.records import Batch, TokenSequence, TrainingSample
from tests.support import deep_ep
from tests.support.gpus import node_with
from tests.support.models import load_plain, plain_logprobs


def weighted_sum(scores, samples):
    weights = np.concatenate([sample.advantages for sample in samples])
    loss = (torch.cat(scores) * torch.from_numpy(weights).to(scores[0].device)).sum()
    return loss, {"loss": loss.detach()}


def plain_backward(model, samples, temperature=1.0):
    model.zero_grad()
    scores = [
        torch.cat([plain_logprobs(model, s.token_ids, s.loss_mask, temperature) for s in sample.sequences])
        for sample in samples
    ]
    weighted_sum(scores, samples)[0].backward()
    return torch.cat(scores).detach()


def decay_groups(model):
    """For an optimizer that spares from weight decay what transformers' Trainer spares."""
    from transformers import Trainer

    decayed, named = Trainer.get_decay_parameter_names(None, model), dict(model.named_parameters())
    return [
        {"params": [parameter for name, parameter in named.items() if name in decayed]},
        {"params": [parameter for name, parameter in named.items() if name not in decayed], "weight_decay": 0.0},
    ]


def first_moment(folder, plain):
    """From a checkpoint. With beta1 = 0 it is the last gradient."""
    moments = {f"optimizer.{name}.exp_avg": torch.empty_like(parameter) for name, parameter in plain.named_parameters()}
    load(moments, storage_reader=FileSystemReader(folder), no_dist=True)
    return torch.cat([tensor.flatten() for tensor in moments.values()])


@dataclass(frozen=True)
class TooLargeLoss:
    """`weighted_sum`, but memory runs out in a micro-batch of more than so many sequences."""

    sequences: int

    splittable = True

    def __call__(self, scores, samples):
        if sum(len(sample.sequences) for sample in samples) > self.sequences:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return weighted_sum(scores, samples)


def group(prompt, answers):
    sequences = [np.array([*prompt, *answer], np.int32) for answer in answers]
    masks = [np.arange(len(sequence)) >= len(prompt) for sequence in sequences]
    ones = [np.ones(len(answer), np.float32) for answer in answers]
    return [TrainingSample([TokenSequence(*pair)], one, one) for *pair, one in zip(sequences, masks, ones, strict=True)]


def _counting(sizes, exchange=torch.distributed.batch_isend_irecv):
    def counted(operations):
        sizes.append(sum(operation.tensor.nbytes for operation in operations))
        return exchange(operations)

    return counted


class InspectedRank(TrainingWorker):
    def allocated(self):
        return torch.cuda.memory_allocated()

    async def count_mlp_calls(self, policy, batch):
        """In one pass with gradients, which are then discarded."""
        names = []
        with register_module_forward_pre_hook(lambda module, _: names.append(type(module).__name__)):
            await self.accumulate(policy, batch, weighted_sum)
        await self.discard_gradients(policy)
        return sum(name.endswith("MLP") for name in names)

    def use_double_for_deep_ep(self):
        self._patches, self._get_buffer = deep_ep.install()

    def groups_with_deep_ep_buffers(self):
        """It also removes the double."""
        self._patches.close()
        return len({id(call.args[0]) for call in self._get_buffer.call_args_list})

    def layer_classes(self, policy):
        """With the classes that they derive from, since FSDP makes its own."""
        layers = decoder_layers(self._policies[policy].model.module)
        return {f"{kind.__module__}.{kind.__name__}" for layer in layers for kind in type(layer).__mro__}

    async def experts_gathered(self, policy, batch):
        """How many experts' weights this rank has as each layer's experts begin to compute."""
        counts, parts = set(), self._policies[policy].model.module.named_modules()
        with ExitStack() as hooks:
            for stack in (part for name, part in parts if name.endswith(".experts")):
                hook = stack.register_forward_pre_hook(lambda stack, _: counts.add(len(local(stack.down_proj))))
                hooks.enter_context(hook)
            await self.score(policy, batch)
        return counts

    async def shapes_summed(self, policy, batch):
        """Of the tensors that the ranks all-reduce while they score."""
        with mock.patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as all_reduce:
            await self.score(policy, batch)
        return {tuple(call.args[0].shape) for call in all_reduce.call_args_list}

    async def export_and_measure(self, policy, folder):
        """Returns the bytes of each batch of messages, and the most that the export added on a GPU."""
        on_gpu = self._device == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if on_gpu else 0
        with mock.patch.object(torch.distributed, "batch_isend_irecv", _counting(sizes := [])):
            await self.export(policy, folder)
        return sizes, torch.cuda.max_memory_allocated() - before if on_gpu else 0

    async def gather_and_measure(self, policy, senders):
        """Returns the checkpoint's tensors that Megatron builds here, their storages' bytes, and the bytes received."""
        dist, received = torch.distributed, []

        def exchange(operations, real=dist.batch_isend_irecv):
            received.extend(each.tensor.nbytes for each in operations if each.op is dist.irecv)
            return real(operations)

        def counted(real):
            def collective(tensor, *args):
                received.append(tensor.nbytes if tensor.numel() > 1 else 0)  # one value only wakes the group
                return real(tensor, *args)

            return collective

        collectives = {name: counted(getattr(dist, name)) for name in ("all_reduce", "broadcast")}
        with (
            mock.patch.multiple(dist, batch_isend_irecv=exchange, **collectives),
            mock.patch("rlx.policy.megatron.assembly._BATCH_BYTES", 1),  # as if every tensor were large
        ):
            buckets = self._policies[policy].weights(2**20, "checkpoint", senders)
            built = {name: value async for bucket in buckets for name, value in bucket.items() if not value.is_meta}
        storage_bytes = {name: tensor.untyped_storage().nbytes() for name, tensor in built.items()}
        return {name: tensor.cpu().numpy() for name, tensor in built.items()}, storage_bytes, sum(received)

    async def weights(self, policy):
        """What an engine would be sent."""
        buckets = self._policies[policy].weights(2**20, "all")
        return {
            name: tensor.float().cpu().clone().numpy() async for bucket in buckets for name, tensor in bucket.items()
        }


class ShardedAlone(PolicyConfig):
    """Has FSDP2 wrap the model on a single rank too, which is how its CUDA path is tested on one GPU."""

    needs_process_group = True


class World:
    """So many ranks, which are slow to start and can hold any number of policies."""

    def __init__(self, size, device="cpu"):
        self._runner, self._size, self._device = asyncio.Runner(), size, device
        self.run, self._ranks, self.policies = self._runner.run, WorkerGroup(), 0
        self.run(self._start())

    def policy(self, folder, backend="fsdp", model=None, optim=None, frozen=False, kind="causal", **settings):
        model = ModelConfig(name=folder, **{"dtype": "float32", **(model or {})})
        self.policies += 1
        context = {"model": model, "kind": kind, "optim": None if frozen else optim or OptimConfig(), "seed": 0}
        config = (ShardedAlone if backend == "sharded_alone" else GROUPS["policy"][backend])(**settings)
        return self.run(PolicyClient.start(self._ranks, partial(build, config, device=self._device, **context)))

    def ask_first_rank(self, method, *args):
        return self.run(self._ranks.call(method, *args))[0]

    def step(self, policy, samples, lr=0.0):
        scores = self.run(policy.accumulate(Batch(samples, 0.7), weighted_sum))
        return scores, self.run(policy.step(lr))

    def save(self, policy, folder):
        self.run(policy.save(Path(folder).absolute()))
        self.run(policy.saved())

    def exported(self, policy, folder):
        self.run(policy.export(Path(folder).absolute()))
        return load_plain(folder).state_dict()

    def close(self):
        self.run(self._ranks.close())
        self._runner.close()

    async def _start(self):
        node = node_with(self._size, self._device)

        async def start(rank):
            factory, gpus = partial(InspectedRank, rank, self._size, self._device), [rank] * (self._device == "cuda")
            self._ranks.handles[rank] = await node.start(f"rank {rank}", factory, stall_timeout=280, gpus=gpus)

        await asyncio.gather(*map(start, range(self._size)))
        await self._ranks.connect(LOOPBACK)
