"""The arguments of one call of `rlx.train` or `rlx.evaluate`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from rlx.config.secrets import concealed, exempt_from_concealing
from rlx.errors import UserError


@dataclass(frozen=True)
class Call:
    """A call holds the arguments as the user passed them, so each may be of any type until it is checked."""

    function: Literal["train", "evaluate"]
    recipe: Any
    overrides: Any
    model: Any
    data: Any
    validation: Any
    reward: Any
    env: Any
    loss: Any
    advantage: Any
    callbacks: Any

    def __post_init__(self) -> None:
        if not isinstance(self.recipe, str | os.PathLike | None):
            raise UserError(
                f"recipe must be a name or a path, and is a {type(self.recipe).__name__}. Pass keys as overrides=..."
            )
        if not isinstance(self.overrides, Mapping | None):
            raise UserError(
                f"overrides must be a dict, such as {{'optim.lr': 1e-5}}, and is a {type(self.overrides).__name__}."
            )
        if not isinstance(self.model, str | os.PathLike | None):
            raise UserError(
                f"model must be a hub id or a folder, and is a {type(self.model).__name__}. Write the model and its "
                "tokenizer with save_pretrained, and pass that folder."
            )

    def to_resume(self, run_dir: str) -> str:
        """Return the call that resumes the run, without secrets, and with an ellipsis for each object."""
        overrides = concealed(_plain(self.overrides or {})) | {"run.dir": run_dir}
        arguments = [repr(_plain(self.recipe)), repr(overrides)]
        for keyword in fields(self)[3:]:
            if (value := getattr(self, keyword.name)) is not None:
                is_text = isinstance(value, str | os.PathLike)
                arguments.append(f"{keyword.name}={repr(concealed(os.fspath(value))) if is_text else '...'}")
        text = f"rlx.{self.function}({', '.join(arguments)})".replace(repr(_OBJECT), "...")
        exempt_from_concealing(text)
        return text


_OBJECT = "<object>"
_LONGEST_LIST = 20


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | int | float | None) else _OBJECT
