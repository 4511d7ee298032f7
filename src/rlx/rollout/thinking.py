"""The budget for thinking: reasoning that is still open after so many tokens is closed, and the model answers.

An engine knows nothing of this. It gets a request that ends at the budget, and then one that goes on from there.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from rlx.chat.format import ChatFormat
from rlx.chat.thinking import closing_tokens, is_reasoning, may_become_reasoning
from rlx.generation.partial_completion import PartialCompletion
from rlx.records import Completion, Ints, KeptSets, Request
from rlx.seeds import derive_seed

Generate = Callable[[Request], Awaitable[Completion]]


async def generate_within_budget(
    generate: Generate, request: Request, chat_format: ChatFormat, answer_so_far: str, may_call_tools: bool
) -> Completion:
    """Sample one turn. `answer_so_far` is the start of it that the prompt holds, such as an opening mark."""
    budget, limit = request.sampling.thinking_budget, request.sampling.max_new_tokens
    if budget is None or budget >= limit:
        return await generate(request)
    marks = chat_format.reasoning_marks
    turn = await generate(replace(request, sampling=replace(request.sampling, max_new_tokens=budget)))

    def text() -> str:
        return answer_so_far + chat_format.tokenizer.decode(turn.token_ids, request.prompt_ids)

    def is_paused() -> bool:
        return turn.finish_reason == "length" and len(turn.token_ids) < limit

    # A small budget may end within the opening mark. A token spells at least a byte of that.
    for _ in marks.prefix.encode():
        if is_paused() and may_become_reasoning(text(), marks):
            turn = await _continued(generate, request, chat_format, turn, 1)
    if is_paused() and is_reasoning(text(), marks):
        closing = closing_tokens(chat_format, turn.token_ids, may_call_tools)
        if len(turn.token_ids) + len(closing) < limit:  # otherwise no token of an answer would fit
            turn = _closed(request, chat_format, turn, closing)
    if is_paused():
        turn = await _continued(generate, request, chat_format, turn, limit - len(turn.token_ids))
    return turn


def _closed(request: Request, chat_format: ChatFormat, turn: Completion, closing: Ints) -> Completion:
    """Return the turn with the forced tokens. The mark may be a stop string, if a client wants the reasoning alone."""
    count = _stops_after(chat_format, request, turn.token_ids, closing)
    token_ids = np.concatenate([turn.token_ids, closing[:count]])
    forced = range(len(turn.token_ids), len(token_ids))
    return replace(turn, token_ids=token_ids, forced=forced, finish_reason="stop" if count else "length")


async def _continued(
    generate: Generate, request: Request, chat_format: ChatFormat, turn: Completion, tokens: int
) -> Completion:
    """Return the turn with up to so many further tokens."""
    more = await generate(
        replace(
            request,
            prompt_ids=np.concatenate([request.prompt_ids, turn.token_ids]),
            sampling=replace(request.sampling, max_new_tokens=tokens),
            seed=derive_seed(request.seed, len(turn.token_ids)),
            known_routes=request.known_routes + (0 if turn.routed_experts is None else len(turn.routed_experts)),
        )
    )
    # The engine cannot see a stop string that began before this request.
    nearby = more.token_ids[: max((len(string.encode()) for string in request.sampling.stop), default=0)]
    if count := _stops_after(chat_format, request, turn.token_ids, nearby):
        more = _first_tokens(more, count)
    return _joined(turn, more)


def _stops_after(chat_format: ChatFormat, request: Request, earlier: Ints, tokens: Ints) -> int | None:
    """Return how many of these tokens it takes to complete a stop string, if they do."""
    sampling = replace(request.sampling, stop_token_ids=frozenset())
    completion = PartialCompletion(replace(request, sampling=sampling))
    completion.token_ids = earlier.tolist()
    for count, token in enumerate(tokens.tolist(), 1):
        completion.append(token, 0.0, 0, chat_format.tokenizer.pretrained)
        if completion.finish_reason == "stop":
            return count
    return None


def _first_tokens(completion: Completion, count: int) -> Completion:
    routes, dropped = completion.routed_experts, len(completion.token_ids) - count
    return replace(
        completion,
        token_ids=completion.token_ids[:count],
        logprobs=completion.logprobs[:count],
        versions=completion.versions[:count],
        kept_sets=completion.kept_sets and completion.kept_sets[:count],
        routed_experts=None if routes is None else routes[: len(routes) - dropped],
        finish_reason="stop",
    )


def _joined(turn: Completion, more: Completion) -> Completion:
    routes = [part.routed_experts for part in (turn, more) if part.routed_experts is not None]
    return replace(
        turn,
        token_ids=np.concatenate([turn.token_ids, more.token_ids]),
        logprobs=np.concatenate([turn.logprobs, more.logprobs]),
        versions=np.concatenate([turn.versions, more.versions]),
        kept_sets=KeptSets.concatenate([turn.kept_sets, more.kept_sets]),
        routed_experts=np.concatenate(routes) if routes else None,
        finish_reason=more.finish_reason,
    )
