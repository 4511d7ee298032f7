"""The output head. For training it works through the vocabulary in tiles, so that no logits outlive their tile."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlx.bulk import fetched
from rlx.models.compilation import compiled
from rlx.models.device import linear
from rlx.records import KeptSets

_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**26}
_WORTH_COMPILING = 2**24  # logits in a pass over the whole vocabulary
_SOFTCAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_LEAST_LOGPROB = -200.0  # its probability is 0 in float32, and 0 times a logit of minus infinity would be NaN


@dataclass(frozen=True)
class TokenScores:
    """This is the result of a `ScoreRequest`, with a row for each position that was asked about."""

    values: Tensor
    top_k_ids: Tensor | None = None  # int32 [rows, k], if the query has `top_k`
    entropy: Tensor | None = None  # [rows], if the query has `entropy`
    kept_logprobs: Tensor | None = None  # [rows], of each first target over its kept set, if the query has those

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(**{name: torch.cat([part.tensors()[name] for part in parts]) for name in parts[0].tensors()})

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that were asked for, by name."""
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}


@dataclass(frozen=True)
class ScoreRequest:
    """A `ScoreRequest` says which log-probabilities are wanted at each of some positions."""

    targets: Tensor  # [rows] or [rows, k]: the tokens whose log-probabilities are wanted
    temperature: float
    top_k: int = 0  # if k, the k most probable tokens are wanted in place of the targets
    vocabulary_size: int | None = None  # if given, the softmax is over the ids below it
    entropy: bool = False  # whether the entropy of each row's distribution is wanted too
    kept_sets: KeptSets | None = None  # if given, each row's first target is also scored over its set alone

    def at(self, rows: slice) -> Self:
        """Return the request for these rows."""
        return replace(self, targets=self.targets[rows], kept_sets=self.kept_sets and self.kept_sets[rows])

    def of_logits(self, logits: Tensor) -> TokenScores:
        logprobs = (logits[:, : self.vocabulary_size] / self.temperature).log_softmax(1)
        if self.top_k:
            values, ids = logprobs.topk(min(self.top_k, logprobs.shape[1]))
            return TokenScores(values, ids.int())
        values = logprobs.gather(1, _as_columns(self.targets)).view(self.targets.shape)
        scores = TokenScores(values, entropy=_entropy(logprobs) if self.entropy else None)
        kept = _KeptTokens.of(self.kept_sets, logits.device)
        return kept.added_to(scores, logprobs[kept.rows, kept.ids]) if kept else scores


@dataclass(frozen=True)
class _KeptTokens:
    """This lists the members of all rows' kept sets. Most sets are small and a few are large, so none is padded."""

    rows: Tensor  # [members]
    ids: Tensor  # [members]

    @classmethod
    def of(cls, sets: KeptSets | None, device: torch.device, first_id: int = 0) -> Self | None:
        if sets is None:
            return None
        rows = np.repeat(np.arange(len(sets.sizes)), sets.sizes)
        token_ids = torch.tensor(fetched(sets.token_ids), device=device)
        return cls(torch.tensor(rows, device=device), token_ids.long() - first_id)

    def in_tile(self, tile: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the column of each member among a tile's logits, and whether it lies in that tile."""
        column = (self.ids - tile.start).clamp(0, logits.shape[1] - 1)
        return column, column == self.ids - tile.start

    def added_to(self, scores: TokenScores, logprobs: Tensor) -> TokenScores:
        """Add the scores over the kept sets, given each member's log-probability over the whole vocabulary."""
        sampled = _as_columns(scores.values)[:, 0]
        highest = sampled.detach().scatter_reduce(0, self.rows, logprobs.detach(), "amax")
        total = torch.zeros_like(sampled).index_add(0, self.rows, (logprobs - highest[self.rows]).exp())
        return replace(scores, kept_logprobs=sampled - highest - total.log())


@dataclass(frozen=True)
class Head:
    """A `Head` is a model's projection onto the vocabulary, or one rank's shard of it."""

    layer: nn.Linear
    scale: float = 1.0
    softcap: float | None = None
    group: dist.ProcessGroup | None = None  # ranks that each hold an equal shard of the vocabulary

    @classmethod
    def of(cls, model: Any, group: dist.ProcessGroup | None = None) -> Self:
        """Takes a model's head, with what some families do to their logits. `CausalLM` checks the result."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        scale *= getattr(config, "lm_head_multiplier", None) or 1.0
        softcap = next(filter(None, (getattr(config, name, None) for name in _SOFTCAP_KEYS)), None)
        return cls(model.get_output_embeddings(), scale, softcap, group)

    def logits(self, hidden: Tensor) -> Tensor:
        """Projects [rows, hidden] to float32 [rows, vocabulary], outside autograd."""
        logits = self._logits(hidden, self.layer.weight, self.layer.bias)
        return torch.cat(self.gathered(logits), 1) if self.group else logits

    def score(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        if not request.top_k:
            return self._score_targets(hidden, request)
        rows = max(128, _TILE_LOGITS[hidden.device.type] // len(self.layer.weight))
        return TokenScores.concatenate([request.of_logits(self.logits(part)) for part in hidden.split(rows)])

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return the log-probability of each row's target or targets, with gradients."""
        return self.score(hidden, ScoreRequest(targets, temperature)).values

    def _score_targets(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        first = self.group.rank() * len(self.layer.weight) if self.group else 0
        weight: Tensor = self.layer.weight
        bias: Tensor | None = self.layer.bias
        if request.vocabulary_size is not None:
            size = max(request.vocabulary_size - first, 0)
            weight = weight[:size]
            bias = None if bias is None else bias[:size]
        targets = _as_columns(request.targets - first)
        kept = _KeptTokens.of(request.kept_sets, hidden.device, first)
        logprobs, entropy, of_members = _Logprobs.apply(hidden, weight, bias, targets, kept, request, self)
        scores = TokenScores(logprobs.view(request.targets.shape), entropy=entropy)
        return kept.added_to(scores, of_members) if kept else scores

    def tiles(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Yields each tile's token ids and logits, the column of each target, and whether that lies in this tile."""
        width = max(256, _TILE_LOGITS[hidden.device.type] // max(len(hidden), 1) // 256 * 256)
        for start in range(0, len(weight), width):
            tile = slice(start, start + width)
            logits = self._logits(hidden, weight[tile], None if bias is None else bias[tile])
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            yield tile, logits, column, column == targets - start

    def gathered(self, tensor: Tensor) -> list[Tensor]:
        """Returns this tensor from each rank of the group."""
        assert self.group is not None
        by_rank = [torch.empty_like(tensor) for _ in range(self.group.size())]
        dist.all_gather(by_rank, tensor, self.group)
        return by_rank

    def _logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(hidden.dtype)
        if hidden.is_cuda and hidden.dtype != torch.float32:  # bfloat16 would round a logit of 20 to an eighth
            logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
            if bias is not None:
                logits += bias.to(hidden.dtype)
        else:
            logits = linear(hidden, weight, None if bias is None else bias.to(hidden.dtype)).float()
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


def _as_columns(targets: Tensor) -> Tensor:
    return targets[:, None] if targets.ndim == 1 else targets


def _log_total(logits: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).logsumexp(1, keepdim=True)


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=_LEAST_LOGPROB)).sum(1)


def _tile_entropy(logits: Tensor, temperature: float) -> Tensor:
    return _entropy((logits / temperature).log_softmax(1))[:, None]


def _joint_entropy(log_totals: Tensor, entropies: Tensor) -> Tensor:
    """Return the entropy over several parts of the vocabulary, from each part's own. Both are [parts, rows, 1].

    It is the entropy of choosing a part, plus the mean entropy within the parts. No large terms cancel in that sum.
    """
    shares = log_totals.softmax(0)
    return (torch.special.entr(shares) + shares * entropies).sum(0)


def _logit_gradient(
    logits: Tensor,
    log_total: Tensor,
    factor: Tensor,
    column: Tensor,
    inside: Tensor,
    temperature: float,
    softcap: float | None,
    dtype: torch.dtype,
    entropy_term: tuple[Tensor, Tensor] | None,
    kept_term: tuple[Tensor, Tensor, Tensor, Tensor] | None,
) -> Tensor:
    """Return the gradient of a tile's logits: the softmax less 1 at each target, times that target's `factor`.

    `entropy_term` holds each row's entropy H and its factor. It adds p (log p + H) times that factor.
    `kept_term` holds the members of kept sets, which are further targets: their rows, columns, `inside` and factors.
    """
    logprobs = (logits / temperature).sub_(log_total)
    softmax_factor = factor.sum(1, keepdim=True)
    if kept_term is not None:
        kept_rows, kept_columns, kept_inside, kept_factor = kept_term
        softmax_factor = softmax_factor.index_add(0, kept_rows, kept_factor[:, None])
    if entropy_term is not None:
        entropy, entropy_factor = entropy_term
        softmax_factor = logprobs.clamp(min=_LEAST_LOGPROB).add_(entropy).mul_(entropy_factor).add_(softmax_factor)
    d_logits = logprobs.exp_().mul_(softmax_factor)
    d_logits.scatter_add_(1, column, -factor * inside)
    if kept_term is not None:
        d_logits.index_put_((kept_rows, kept_columns), -kept_factor * kept_inside, accumulate=True)
    if softcap:
        d_logits *= 1 - (logits / softcap).square()
    return d_logits.to(dtype)


def _fused(function: Callable[..., Tensor], hidden: Tensor, weight: Tensor) -> Callable[..., Tensor]:
    """On a GPU, each unfused operation on the logits takes about as long as the product that made them."""
    is_large = hidden.is_cuda and len(hidden) * len(weight) >= _WORTH_COMPILING
    return compiled(function, dynamic=True) if is_large else function


class _Logprobs(torch.autograd.Function):
    """This autograd function is a fused linear layer and log-softmax, which recomputes its logits a tile at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        kept: _KeptTokens | None,
        request: ScoreRequest,
        head: Head,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the targets' log-probabilities and, on request, the rows' entropy and those of the kept tokens."""
        temperature = request.temperature
        chosen = torch.zeros(targets.shape, device=hidden.device)
        # Updated in place: a small result kept from each tile would pin the heap between the tiles' large ones.
        log_total = chosen.new_full((len(hidden), 1), -torch.inf)
        entropy = torch.zeros_like(log_total) if request.entropy else None
        log_total_of, entropy_of = _fused(_log_total, hidden, weight), _fused(_tile_entropy, hidden, weight)
        members = chosen.new_zeros(len(kept.ids) if kept else 0)
        for tile, logits, column, inside in head.tiles(hidden, weight, bias, targets):
            chosen += torch.where(inside, logits.gather(1, column) / temperature, 0.0)
            if kept:
                column, inside = kept.in_tile(tile, logits)
                members += torch.where(inside, logits[kept.rows, column] / temperature, 0.0)
            tile_log_total = log_total_of(logits, temperature)
            if entropy is not None:
                entropies = torch.stack([entropy, entropy_of(logits, temperature)])
                entropy.copy_(_joint_entropy(torch.stack([log_total, tile_log_total]), entropies))
            torch.logaddexp(log_total, tile_log_total, out=log_total)
        if head.group:
            parts = torch.stack(head.gathered(torch.cat([chosen, log_total], 1)))
            if entropy is not None:
                entropy = _joint_entropy(parts[..., -1:], torch.stack(head.gathered(entropy)))
            if kept:
                dist.all_reduce(members, group=head.group)
            chosen, log_total = parts[..., :-1].sum(0), parts[..., -1:].logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, targets, log_total, entropy)
        ctx.head, ctx.temperature, ctx.kept = head, temperature, kept
        of_members = members - log_total[kept.rows, 0] if kept else None
        return chosen - log_total, None if entropy is None else entropy[:, 0].clone(), of_members

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_logprobs, d_entropy, d_members = gradients
        hidden, weight, bias, targets, log_total, entropy = ctx.saved_tensors
        head, temperature, kept = ctx.head, ctx.temperature, ctx.kept
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        slope = -head.scale / temperature
        factor = d_logprobs * slope
        entropy_term = None if entropy is None else (entropy, d_entropy[:, None] * slope)
        tile_gradient = _fused(_logit_gradient, hidden, weight)
        for tile, logits, column, inside in head.tiles(hidden, weight, bias, targets):
            kept_term = (kept.rows, *kept.in_tile(tile, logits), d_members * slope) if kept else None
            d_logits = tile_gradient(
                logits,
                log_total,
                factor,
                column,
                inside,
                temperature,
                head.softcap,
                hidden.dtype,
                entropy_term,
                kept_term,
            )
            d_hidden += linear(d_logits, weight[tile].to(hidden.dtype).T)
            if d_weight is not None:
                d_weight[tile] = linear(d_logits.T, hidden.T)
            if d_bias is not None:
                d_bias[tile] = d_logits.sum(0, dtype=torch.float32)
        if head.group:
            dist.all_reduce(d_hidden, group=head.group)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None, None, None, None
