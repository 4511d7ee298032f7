"""Tiny mixtures of experts, and plain computations of replay, load and the balancing loss."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers

from tests.support.models import EOS, VOCABULARY, make_tokenizer

EXPERTS, PER_TOKEN, MISSING = 8, 2, 255
_COMMON = {
    "vocab_size": len(VOCABULARY),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "num_experts_per_tok": PER_TOKEN,
}
_TWO = {"num_hidden_layers": 2, "moe_intermediate_size": 16}
_GROUPED = {**_TWO, "num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": EXPERTS, "n_group": 2}
_GROUPED |= {"topk_group": 1, "routed_scaling_factor": 2.5}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_LATENT["num_key_value_heads"] = 4
_DELTA = {**_TWO, "num_experts": EXPERTS, "shared_expert_intermediate_size": 16, "head_dim": 16}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_NEMOTRON = {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"], "head_dim": 8, "n_groups": 2}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "chunk_size": 8}
_NEMOTRON |= {"n_routed_experts": EXPERTS, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}


@dataclass(frozen=True)
class Family:
    """Each has two layers with experts. The last three fields are what its paper says of the experts' weights."""

    config: dict
    score: str = "softmax"
    normalizes: bool = True
    scale: float = 1.0


MIXTURES = {
    "qwen3_moe": Family({**_TWO, "num_experts": EXPERTS, "norm_topk_prob": True}),
    "glm4_moe": Family({**_GROUPED, "head_dim": 8}, "sigmoid", scale=2.5),
    "gpt_oss": Family({"num_hidden_layers": 2, "num_local_experts": EXPERTS, "head_dim": 8}),
    "lfm2_moe": Family(
        {**_TWO, "num_experts": EXPERTS, "num_dense_layers": 0, "layer_types": ["conv", "full_attention"]}, "sigmoid"
    ),
    "deepseek_v2": Family({**_GROUPED, **_LATENT, "topk_method": "group_limited_greedy"}, normalizes=False, scale=2.5),
    "deepseek_v3": Family({**_GROUPED, **_LATENT}, "sigmoid", scale=2.5),
    "mixtral": Family({"num_hidden_layers": 2, "num_local_experts": EXPERTS}),
    "granitemoe": Family({"num_hidden_layers": 2, "num_local_experts": EXPERTS}),
    "olmoe": Family({"num_hidden_layers": 2, "num_experts": EXPERTS}, normalizes=False),
    "qwen3_5_moe_text": Family(_DELTA),
    "qwen3_next": Family(_DELTA),
    "nemotron_h": Family(_NEMOTRON, "sigmoid"),
}
_OTHERS = {"phimoe": {"num_hidden_layers": 2, "num_local_experts": EXPERTS}}  # it chooses without a top k


def save_mixture(folder, family):
    settings = MIXTURES[family].config if family in MIXTURES else _OTHERS[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **_COMMON | settings)
    )
    for bias in biases(model).values():
        bias.normal_(std=0.02)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def biases(model):
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith("_bias")}


def plain_routers(model):
    return [layer for layer in model.modules() if type(layer).__name__.endswith("Router")]


def with_forced_routes(samples, missing=0.2):
    """Random routes that depend only on a token's prefix, as a sampler's do. Some are missing."""

    def routes(token_ids):
        rows = np.full((len(token_ids), 2, PER_TOKEN), MISSING, np.uint8)
        for position in range(len(token_ids) - 1):
            rng = np.random.default_rng([position, *token_ids[: position + 1]])
            if rng.random() >= missing:
                rows[position] = [rng.permutation(EXPERTS)[:PER_TOKEN] for _ in range(2)]
        return rows

    return [
        replace(sample, sequences=[replace(s, routed_experts=routes(s.token_ids)) for s in sample.sequences])
        for sample in samples
    ]


@dataclass
class PlainResult:
    logprobs: torch.Tensor
    counts: np.ndarray  # [layers, experts]
    balance: float  # summed over layers
    mismatch: float


def plain_step(model, family, samples, balance_coef=0.0, temperature=0.7):
    """Leaves the gradient of `weighted_sum` and of the balancing loss in the model, from one sequence at a time."""
    rule, counts, balance, differing, logprobs = MIXTURES[family], np.zeros((2, EXPERTS), np.int64), [], [], []

    def route(layer, routes, output):
        ids_come_first = not output[0].is_floating_point()  # as in GraniteMoE, in some releases of transformers
        logits, _, own = output[::-1] if ids_come_first else output
        scores, ids = logits.softmax(-1) if rule.score == "softmax" else logits.sigmoid(), own.clone()
        for position in range(len(ids)):
            if routes is not None and routes[position, layer, 0] != MISSING:
                ids[position] = torch.tensor(routes[position, layer].tolist())
                differing.append(set(ids[position].tolist()) != set(own[position].tolist()))
        weights = scores.gather(1, ids)
        weights = rule.scale * (weights / weights.sum(1, keepdim=True) if rule.normalizes else weights)
        load = torch.bincount(ids.flatten(), minlength=EXPERTS)
        counts[layer] += load.numpy()
        balance.append(EXPERTS * (load / load.sum()) @ (scores / scores.sum(1, keepdim=True)).mean(0))
        return (ids, weights, logits) if ids_come_first else (logits, weights, ids)

    sequences = [sequence for sample in samples for sequence in sample.sequences if sequence.loss_mask.any()]
    for sequence in sequences:
        last = np.flatnonzero(sequence.loss_mask)[-1]
        token_ids = torch.tensor(sequence.token_ids[: last + 1], dtype=torch.int64)
        with ExitStack() as hooks:
            for layer, router in enumerate(plain_routers(model)):
                hook = lambda _, __, output, at=(layer, sequence.routed_experts): route(*at, output)  # noqa: E731
                hooks.enter_context(router.register_forward_hook(hook))
            rows = (model(token_ids[None, :-1], use_cache=False).logits[0] / temperature).log_softmax(-1)
        logprobs.append(rows.gather(1, token_ids[1:, None])[:, 0][sequence.loss_mask[1 : last + 1]])
    scores, mean_balance = torch.cat(logprobs), sum(balance) / len(sequences)
    model.zero_grad()
    advantages = torch.tensor(np.concatenate([sample.advantages for sample in samples]))
    (scores @ advantages + balance_coef * mean_balance).backward()
    return PlainResult(scores.detach(), counts, mean_balance.item(), float(np.mean(differing)) if differing else 0.0)
