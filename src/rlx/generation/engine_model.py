"""Which folder the engines of a run load."""

import logging
import shutil
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from rlx.artifacts import files
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig
from rlx.models.stored import StoredModel
from rlx.policy.model_folder import write_dequantized
from rlx.process import calls

log = logging.getLogger(__name__)


async def engine_model(config: Config, run: Path, cleanup: AsyncExitStack) -> ModelConfig:
    """An external engine that loaded quantised files could not take the policy's plain weights, so it gets a copy."""
    if not (config.generation.package and config.algorithm.trains):
        return config.model
    stored = await calls.call(StoredModel, config.model)
    if not stored.is_quantized:
        return config.model
    folder = files.unfinished(run / "dequantized_model")
    shutil.rmtree(folder, ignore_errors=True)  # left by a kill
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    log.info("Writing a dequantised copy of %s for the engines, which is removed when they stop.", stored.name)
    await calls.call(write_dequantized, stored, folder)
    return replace(config.model, name=str(folder))
