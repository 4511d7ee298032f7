"""The gap between sampler and trainer of a mixture of experts, on the same tokens with router replay and without."""

import argparse
import asyncio
import os
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rlx.algorithms.sampler_gap import sampler_gap
from rlx.builder.route_layout import route_layout
from rlx.cluster.nodes import LOOPBACK, LocalNode, Machine
from rlx.config.build import factory
from rlx.config.policies import PolicyConfig
from rlx.config.schema import GROUPS
from rlx.config.sections import ModelConfig
from rlx.generation.base import DeviceSharing
from rlx.generation.interpreter import engine_python
from rlx.generation.pool import EnginePool
from rlx.models import pretrained
from rlx.policy.fsdp import FsdpPolicy
from rlx.records import Batch, Request, Sampling, TokenSequence, TrainingSample
from rlx.routes import RouterStats, routes_of_sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SYSTEM = {"role": "system", "content": "Think aloud."}
QUESTIONS = [
    "A train covers 210 km in 2.5 hours. How far does it get in 4?",
    "Why is the sum of two odd numbers even?",
    "Write a Python function that merges two sorted lists.",
    "Why do leaves change their colour in autumn?",
    "How many ways are there to seat five people at a round table?",
    "Tell a story about a lighthouse keeper who fears the sea.",
    "What does a database index cost?",
    "Which is larger, 2 to the 30th or 3 to the 20th?",
    "Plan three days in Lisbon.",
    "What caused the decline of the Hanseatic League?",
    "Solve 3x + 7 = 5x - 9.",
    "How does a vaccine work?",
]


async def sample(engine: str, model: ModelConfig, tokens: int) -> list[TrainingSample]:
    """Answer each question once, at temperature 1, in an engine that has gone before the trainer is loaded."""
    config, tokenizer = GROUPS["generation"][engine](), pretrained.load_tokenizer(model)
    routes = {"route_layout": route_layout(model), "reports_routes": True}
    build = factory(config, model=model, device=DEVICE, shared=None, sharing=DeviceSharing(), **routes)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[:1] if DEVICE == "cuda" else []
    node = LocalNode(Machine.here(LOOPBACK, gpus))
    options = {"stall_timeout": 3600, "python": engine_python(config, DEVICE), "gpus": range(len(gpus))}
    pool = EnginePool([partial(node.start, "engine", build, **options)], max_restarts=0, affinity=1)

    sampling = Sampling(tokens, stop_token_ids=frozenset([tokenizer.eos_token_id]), return_routes=True)
    conversations = [[SYSTEM, {"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    requests = [Request(np.array(prompt, np.int32), sampling, seed) for seed, prompt in enumerate(prompts)]
    try:
        await pool.start()
        completions = await asyncio.gather(*map(pool.generate, requests))
    finally:
        await pool.close()

    samples = []
    for request, completion in zip(requests, completions, strict=True):
        token_ids = np.concatenate([request.prompt_ids, completion.token_ids])
        loss_mask = np.arange(len(token_ids)) >= len(request.prompt_ids)
        routed_experts = routes_of_sequence([completion.routed_experts], len(token_ids))
        sequence = TokenSequence(token_ids, loss_mask, routed_experts=routed_experts)
        samples.append(TrainingSample([sequence], sampler_logprobs=completion.logprobs))
    return samples


async def measure(policy: FsdpPolicy, samples: list[TrainingSample], replay: bool) -> dict[str, float]:
    """Score each sample alone, so that the rows that leave a router are that sample's tokens."""
    taken: list[torch.Tensor] = []

    def note_ids(_: object, __: object, outputs: tuple[torch.Tensor, ...]) -> None:
        [ids] = [output for output in outputs if not output.is_floating_point()]
        taken.append(ids.cpu())

    hooks = [router.register_forward_hook(note_ids) for router in policy.model.routers.modules.values()]
    scored, differing, stats = [], [], []
    for each in samples:
        scores = await policy.score(Batch([each if replay else each.tokens_only()]))
        scored.append(replace(each, old_logprobs=scores.values[0]))
        stats.append(scores.router_stats)
        reported = each.sequences[0].routed_experts[:-1]
        differing.append((np.sort(torch.stack(taken, 1)[: len(reported)].numpy()) != np.sort(reported)).any(-1))
        taken.clear()
    for hook in hooks:
        hook.remove()

    errors = np.concatenate([np.abs(each.old_logprobs - each.sampler_logprobs) for each in scored])
    by_token_and_layer = np.concatenate(differing)
    figures = {
        "train/logprob_error": errors.mean(),
        "its 99th percentile": np.quantile(errors, 0.99),
        "its maximum": errors.max(),
        **{name: np.mean([sampler_gap(each, name) for each in scored]) for name in ("mult_prob_error", "seq_mean_k3")},
        "routes that differ": by_token_and_layer.mean(),
        "tokens with such a route": by_token_and_layer.any(1).mean(),
    }
    if replay:
        figures["train/router_mismatch"] = RouterStats.total(stats).metrics()["train/router_mismatch"]
    return figures


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--engine", default="torch", choices=["torch", "vllm", "sglang"])
    parser.add_argument("--tokens", type=int, default=64, help="the most in each answer")
    options = parser.parse_args()
    model = ModelConfig(options.model, dtype="bfloat16", max_seq_len=options.tokens + 256)

    samples = await sample(options.engine, model, options.tokens)
    # Without an optimizer, whose state would triple the memory.
    policy = FsdpPolicy(PolicyConfig(router_replay=True), model=model, optim=None, seed=0, device=DEVICE)
    await policy.start()
    policy.model.require_routes("policy.router_replay")
    without, replayed = await measure(policy, samples, replay=False), await measure(policy, samples, replay=True)

    read = sum(len(each.sequences[0].token_ids) - 1 for each in samples)
    print(f"{sum(each.trained_tokens for each in samples)} sampled tokens; routes of {read}, with the prompts.")
    print(f"{'':26}{'without':>10}{'replay':>10}")
    for name, value in replayed.items():
        print(f"{name:26}{f'{without[name]:.5f}' if name in without else '':>10}{value:10.5f}")


if __name__ == "__main__":
    asyncio.run(main())
