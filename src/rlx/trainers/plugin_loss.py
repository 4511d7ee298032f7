"""Calls the user's own loss on a training rank, and checks what it returns."""

import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlx.algorithms.loss_inputs import LossInputs
from rlx.config.plugins import Plugin
from rlx.errors import UserError, first_line
from rlx.models.device import is_out_of_memory
from rlx.process.user_modules import is_user_source


@dataclass(frozen=True)
class PluginLoss:
    """This is the function that `algorithm.loss` names. Any mistake in it becomes an error that says where it is."""

    plugin: Plugin

    def __call__(self, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss of each token, and each of the function's figures as a sum over the tokens."""
        # The check of the gradient must stop at these copies. FSDP takes any gradient that reaches the model's own
        # outputs for the start of the backward pass.
        inputs = replace(inputs, logprobs=inputs.logprobs.clone(), entropy=inputs.entropy.clone())
        returned = self._call(inputs)
        has_figures = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
        losses, figures = returned if has_figures else (returned, {})
        tokens = len(inputs.logprobs)
        if not isinstance(losses, Tensor) or losses.shape != (tokens,):
            self._refuse(
                f"returned {_described(losses)}",
                f"Return a loss for each token, here of shape [{tokens}], or that and a dict of figures. rlx takes "
                "the mean itself.",
            )
        if losses.device != inputs.logprobs.device:
            self._refuse(f"returned a loss on {losses.device}", f"Keep it on {inputs.logprobs.device}.")
        sums = {name: self._sum_of_figure(name, figure, tokens) for name, figure in figures.items()}
        gradients = self._gradients(losses, inputs)
        if inputs.logprobs.isfinite().all():  # otherwise the model is at fault, which the optimizer's step reports
            self._check_finite(inputs, losses, gradients, sums)
        return losses, sums

    def _call(self, inputs: LossInputs) -> Any:
        """The function gets copies, so that it may change them in place."""
        tensors = {entry.name: getattr(inputs, entry.name) for entry in fields(inputs)}
        copies = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
        try:
            return self.plugin(replace(inputs, **copies))
        except (Exception, SystemExit) as error:  # an exit would look like a rank's death, and restart the run
            if is_out_of_memory(error):  # a smaller micro-batch may help
                raise
            frames = inspect.getinnerframes(error.__traceback__, context=0) if error.__traceback__ else []
            where = self._innermost_line(frames) or self._definition()
            raise UserError(f"{self.plugin} raised {type(error).__name__}: {first_line(error)} ({where})") from None

    def _sum_of_figure(self, name: object, figure: object, tokens: int) -> Tensor:
        """A single number counts as the mean over the tokens."""
        if not isinstance(name, str) or not re.fullmatch(r"[\w./-]+", name):
            self._refuse(f"returned a figure named {name!r}", "A name has only letters, digits and _ . / -.")
        if isinstance(figure, numbers.Real):
            figure = torch.tensor(float(figure), dtype=torch.float64)
        if not isinstance(figure, Tensor) or figure.shape not in ((), (1,), (tokens,)):
            self._refuse(
                f"returned {_described(figure)} as the figure {name}",
                f"Return a number, or a value for each token, here of shape [{tokens}].",
            )
        return figure.detach().double().expand(tokens).sum().cpu()

    def _gradients(self, losses: Tensor, inputs: LossInputs) -> list[Tensor]:
        """Run the backward pass through the user's code alone, where its faults can still be told from the model's."""
        found: tuple[Tensor | None, ...] = ()
        if losses.requires_grad:
            try:
                sources = [inputs.logprobs, inputs.entropy]
                found = torch.autograd.grad(losses.sum(), sources, retain_graph=True, allow_unused=True)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._refuse("returned a loss whose backward pass fails", first_line(error))
        if not (gradients := [gradient for gradient in found if gradient is not None]):
            self._refuse(
                "returned a loss without a gradient",
                "Compute it from inputs.logprobs or inputs.entropy, without detaching them. To leave tokens out, "
                "multiply their loss by 0.",
            )
        return gradients

    def _check_finite(
        self, inputs: LossInputs, losses: Tensor, gradients: list[Tensor], sums: dict[str, Tensor]
    ) -> None:
        remedy = "Look for a division by 0, the logarithm or root of 0 or less, an overflow, or a mean over no tokens."
        for what, values in {"a loss": losses, **{f"the figure {name}": sums[name] for name in sums}}.items():
            if not values.isfinite().all():
                is_bad, word = (torch.isnan, "NaN") if values.isnan().any() else (torch.isinf, "infinite")
                with _FirstBadValue(is_bad) as search:
                    self._call(inputs)
                self._refuse(f"returned {what} that is {word}", remedy, self._innermost_line(search.frames))
        if not all(gradient.isfinite().all() for gradient in gradients):
            self._refuse(
                "returned a loss whose gradient is not finite",
                f"{remedy} Both branches of a torch.where count for the gradient.",
            )

    def _refuse(self, fault: str, remedy: str, where: str | None = None) -> NoReturn:
        raise UserError(f"{self.plugin} {fault} ({where or self._definition()}). {remedy}") from None

    def _innermost_line(self, frames: list[inspect.FrameInfo]) -> str | None:
        """Name the last of these frames that is in the user's code, which may be installed or a notebook's cell."""
        file = getattr(self._code(), "co_filename", None)
        users = [frame for frame in frames if frame.filename == file or is_user_source(frame.filename)]
        return f"{users[-1].filename}, line {users[-1].lineno}" if users else None

    def _definition(self) -> str:
        code = self._code()
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else "which has no source"

    def _code(self) -> Any:
        function = self.plugin.function
        function = inspect.unwrap(getattr(function, "func", function))  # within a functools.partial or a decorator
        return getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)


class _FirstBadValue(TorchFunctionMode):
    """Within this context, the call stack is noted of the first operation whose result has a bad value."""

    def __init__(self, is_bad: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._is_bad = is_bad
        self.frames: list[inspect.FrameInfo] = []  # the outermost first

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not self.frames and isinstance(result, Tensor) and self._is_bad(result).any():
            self.frames = inspect.stack(context=0)[::-1]
        return result


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
