"""The routers of a transformers mixture of experts: their precision, and the hook through which rlx sees routes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlx.errors import UserError
from rlx.models import pretrained
from rlx.models.router_choice import Choice, Choose, RouterMode
from rlx.routes import Routes, route_dtype

# From the number of a layer among those with experts, and its router's choice, to the ids that the tokens go to.
RouterHook = Callable[[int, Choice], Tensor]

_BIASES = ("e_score_correction_bias", "expert_bias")
_hook: ContextVar[RouterHook | None] = ContextVar("router_hook", default=None)


def find_routers(module: Any) -> dict[str, nn.Module]:
    """Return the modules that score the experts, by their names. The module may be blank, and may have adapters."""

    def below(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            is_beside_experts = name in ("gate", "router") and hasattr(parent, "experts")
            if is_beside_experts or type(child).__name__.endswith(("Router", "TopKGating")):
                yield prefix + name, child
            else:
                yield from below(child, f"{prefix}{name}.")

    return dict(below(module, "")) if pretrained.has_experts(module.config) else {}


def has_expert_layers(module: Any) -> bool:
    """The config alone does not tell, since the dense models of some families keep their keys for experts."""
    return bool(find_routers(module)) or any(name.endswith(".experts") for name, _ in module.named_modules())


def router_biases(module: Any) -> dict[str, Tensor]:
    """Return the buffers that routers add to the scores when they choose, by their names."""
    return {name: buffer for name, buffer in module.named_buffers() if name.rpartition(".")[2] in _BIASES}


@dataclass(frozen=True)
class RouterShape:
    """These are the sizes of a model's routes."""

    layers: int  # those with experts
    experts: int
    experts_per_token: int


class RouteRecorder:
    """This hook keeps the routes of the passes that run under it, and changes none."""

    def __init__(self, shape: RouterShape) -> None:
        self._shape = shape
        self._ids: dict[int, list[Tensor]] = defaultdict(list)

    def __call__(self, layer: int, choice: Choice) -> Tensor:
        self._ids[layer].append(choice.own_ids)
        return choice.own_ids

    def routes(self) -> Routes:
        """Return a row for each token of each pass, in the order of the inputs, padding included."""
        shape = self._shape
        ids = torch.stack([torch.cat(self._ids[layer]) for layer in range(shape.layers)], dim=1)
        routes: Any = ids.to(torch.int16).cpu().numpy().astype(route_dtype(shape.experts, shape.experts_per_token))
        return routes


@dataclass(frozen=True)
class _Trial:
    """This is what one call of a router has shown."""

    router: nn.Module
    deciding: int  # the number of its last top-k call
    tokens: int
    experts: int
    experts_per_token: int


class Routers:
    """These are all the routers of one model. A dense model has none, and is left untouched.

    Each family's own code runs. Once `check` has passed, a hook can see and replace what it takes as the top k.
    """

    def __init__(self, module: Any, dtype: torch.dtype, in_float32: bool) -> None:
        """`dtype` is that of the model's arithmetic."""
        self.modules = find_routers(module)
        self.shape: RouterShape | None = None  # once the check has passed
        self.problem: str | None = None  # once it has failed
        self._family = type(module).__name__
        self._weight_dtype = dtype if in_float32 and dtype != torch.float32 else None
        self._layers: dict[nn.Module, tuple[int, int]] = {}  # each router's layer, and its deciding top-k call
        self._trials: list[_Trial] | None = None  # during the check
        for router in self.modules.values():
            router.forward = partial(self._forward, router, router.forward)
        for bias in router_biases(module).values():  # in bfloat16, a step of 0.001 would be lost
            bias.data = bias.data.float()

    def check(self, run: Callable[[], object], tokens: int | None = None) -> None:
        """Try each router on its inputs in `run`, which is one pass through the model, over so many tokens if given."""
        if self.shape or self.problem:
            return
        trials = self._trials = []
        try:
            with torch.no_grad():
                run()
        finally:
            self._trials = None
        sizes = {(trial.experts, trial.experts_per_token) for trial in trials}
        if self.problem or not trials:
            self.problem = self.problem or "rlx finds no router in it"
        elif len(sizes) > 1:
            self.problem = "its layers differ in their numbers of experts"
        elif len({trial.router for trial in trials}) < len(trials):
            self.problem = "a router runs more than once in a pass"
        elif tokens is not None and any(trial.tokens != tokens for trial in trials):
            self.problem = "under this layout its routers do not see each token once"
        else:
            self._layers = {trial.router: (layer, trial.deciding) for layer, trial in enumerate(trials)}
            self.shape = RouterShape(len(trials), *sizes.pop())

    def require(self, key: str) -> RouterShape:
        """After `check`, return the shape, or refuse the config key that needs the hook."""
        if self.shape is None:
            raise UserError(f"{key} cannot work with {self._family}: {self.problem}. Remove it.")
        return self.shape

    @contextmanager
    def hooked(self, hook: RouterHook) -> Iterator[None]:
        """Within this context, and in any recomputation of its passes, the hook decides where tokens go."""
        assert self.shape, "The routers have not passed their check."
        token = _hook.set(hook)
        try:
            yield
        finally:
            _hook.reset(token)

    @contextmanager
    def recording(self) -> Iterator[RouteRecorder]:
        assert self.shape, "The routers have not passed their check."
        recorder = RouteRecorder(self.shape)
        with self.hooked(recorder):
            yield recorder

    def _forward(self, router: nn.Module, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = next(iter((*args, *kwargs.values())))

        def call(mode: RouterMode) -> Any:
            with self._precision(hidden.device), mode:
                output = plain(*args, **kwargs)
            return _as_activations(output, hidden.dtype) if self._weight_dtype else output

        if self._trials is not None:
            return self._try(router, call, self._trials)
        if hook := _hook.get():
            layer, deciding = self._layers[router]
            return call(RouterMode(self._weight_dtype, partial(hook, layer), deciding))
        return call(RouterMode(self._weight_dtype)) if self._weight_dtype else plain(*args, **kwargs)

    def _precision(self, device: torch.device) -> AbstractContextManager[Any]:
        is_on = torch.is_autocast_enabled(device.type) and not self._weight_dtype
        return torch.autocast(device.type, torch.get_autocast_dtype(device.type), enabled=is_on)

    def _try(self, router: nn.Module, call: Callable[[RouterMode], Any], trials: list[_Trial]) -> Any:
        """A router must give its own results when it is handed its own ids, and must heed any others."""
        watching = RouterMode(self._weight_dtype)
        native = call(watching)
        choices: list[Choice] = []

        def with_hook(choose: Choose) -> list[Tensor]:
            return _tensors(call(RouterMode(self._weight_dtype, choose, watching.top_k_calls)))

        def own(choice: Choice) -> Tensor:
            choices.append(choice)
            return choice.own_ids

        replayed, name = with_hook(own), type(router).__name__
        if not choices:
            self.problem = f"its {name} does not itself choose the top k of its scores"
            return native
        [choice] = choices
        (tokens, experts), per_token = choice.scores.shape, choice.own_ids.shape[1]
        others = (choice.own_ids + experts // 2) % experts
        forced = with_hook(lambda _: others)
        if fault := _fault(_tensors(native), replayed, forced, others):
            self.problem = f"its {name} {fault}"
        trials.append(_Trial(router, watching.top_k_calls, tokens, experts, per_token))
        return native


def _tensors(output: Any) -> list[Tensor]:
    return [part for part in (output if isinstance(output, tuple) else [output]) if isinstance(part, Tensor)]


def _fault(native: list[Tensor], replayed: list[Tensor], forced: list[Tensor], forced_ids: Tensor) -> str | None:
    """Compare a router's outputs as they are, with its own ids handed to it, and with other ids."""
    if not all(map(partial(torch.allclose, rtol=1e-2, atol=0), native, replayed)):
        return "gives other results when it is handed its own choice"
    if all(map(torch.equal, native, forced)) or not _holds(forced, forced_ids):
        return "does not heed the experts that it is handed"
    return None


def _holds(outputs: list[Tensor], ids: Tensor) -> bool:
    """Return whether any ids among a router's outputs are these, and any weights for them are usable."""
    for output in outputs:
        if output.shape[-1:] == ids.shape[-1:] and output.numel() == ids.numel():
            rows = output.reshape(ids.shape)
            is_right = rows.isfinite() & (rows != 0) if output.is_floating_point() else rows == ids
            if not is_right.all():
                return False
    return True


def _as_activations(output: Any, dtype: torch.dtype) -> Any:
    """Round the experts' weights, which would otherwise widen the experts' outputs and double their memory.

    The usual router returns logits, weights and ids. Any other, such as Llama 4's, has all its results rounded.
    """
    if not isinstance(output, tuple):
        return output
    ids = [part.shape for part in _tensors(output) if not part.is_floating_point()]
    is_usual = len(output) == 3 and len(ids) == 1

    def is_rounded(part: Any) -> bool:
        return isinstance(part, Tensor) and part.is_floating_point() and (not is_usual or part.shape in ids)

    return tuple(part.to(dtype) if is_rounded(part) else part for part in output)
