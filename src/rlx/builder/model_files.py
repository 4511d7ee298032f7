"""Notices a model folder that changes while the run goes on."""

from pathlib import Path

from rlx.config.named_models import named_models
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import download, folders


class ModelFiles:
    """This remembers the files of a run's models as they were at its start, which is what the run has recorded."""

    def __init__(self, config: Config) -> None:
        self._stamps = {name: _stamps(name) for name in named_models(config).values()}

    def check_unchanged(self, model: ModelConfig) -> None:
        if _stamps(model.name) != self._stamps[model.name]:
            raise UserError(
                f"The files of {download.hub_id(model.name)} have changed since the run started, so it cannot be "
                "loaded again. Restore them, and resume the run."
            )


def _stamps(name: str) -> dict[str, tuple[int, ...]]:
    return {file: folders.stamp(Path(name, file)) for file in folders.model_files(Path(name))}
