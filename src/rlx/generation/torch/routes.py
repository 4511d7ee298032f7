"""How the built-in engine reports routes. A route is kept wherever its token's keys and values are."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rlx.generation.torch.history import History
from rlx.generation.torch.patterns import PromptKey
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.models.causal_lm import CausalLM
from rlx.models.forest import Indices
from rlx.records import required
from rlx.routes import Routes


class RouteLog:
    """This records the routes of a decoder's passes, and hands them to its completions. If it is off, it does nothing.

    It records for all completions, since one that asks for no routes may share its prefill with one that does.
    """

    def __init__(self, model: CausalLM, is_on: bool) -> None:
        self._routers = model.routers
        self._is_on = is_on
        self._of_prompts: dict[PromptKey, Routes] = {}

    @contextmanager
    def prefill(
        self, prompts: Iterable[PromptKey], paths: Sequence[Indices], pasts: Sequence[tuple[History, int]] = ()
    ) -> Iterator[None]:
        """Surround a pass over prompts. `paths` has each one's rows in it, which come after any from a history."""
        if not self._is_on:
            yield
            return
        with self._routers.recording() as recorder:
            yield
        routes = recorder.routes()
        for index, (key, path) in enumerate(zip(prompts, paths, strict=True)):
            self._of_prompts[key] = routes[path]
            if pasts:
                history, known = pasts[index]
                self._of_prompts[key] = np.concatenate([required(history.routes)[:known], self._of_prompts[key]])

    @contextmanager
    def decoding(self, completions: Collection[RunningCompletion]) -> Iterator[None]:
        """Surround a pass whose last rows are the newest tokens of these completions."""
        if not (self._is_on and completions):
            yield
            return
        with self._routers.recording() as recorder:
            yield
        for completion, row in zip(completions, recorder.routes()[-len(completions) :], strict=True):
            completion.routes.append(row[None])

    def end_step(self, completions: Sequence[RunningCompletion]) -> None:
        """Give new completions the routes of their prompts, and forget the prompts that are no longer in use."""
        if not self._is_on:
            return
        self._of_prompts = {each.prompt_key: self._of_prompts[each.prompt_key] for each in completions}
        for completion in completions:
            if not completion.token_ids:
                completion.routes.append(self._of_prompts[completion.prompt_key][completion.request.known_routes :])

    def of_history(self, completion: RunningCompletion) -> Routes | None:
        """Return the routes of all the tokens that were read for a completion, from the first of its prompt."""
        if not self._is_on:
            return None
        skipped = self._of_prompts[completion.prompt_key][: completion.request.known_routes]
        return np.concatenate([skipped, *completion.routes])
