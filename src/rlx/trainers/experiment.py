"""A run before any model is loaded: its checked config, its environment and its data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.artifacts.run_folder import RunFolder
from rlx.config.identity import identity
from rlx.config.layout import plan_layout
from rlx.config.memory import memory_estimate
from rlx.config.schema import Config
from rlx.config.secrets import concealed
from rlx.config.sections import GENERATED
from rlx.data.loading import Data
from rlx.envs.base import Env


@dataclass(frozen=True)
class Experiment:
    config: Config
    env: Env
    data: Data

    def identity(self) -> dict[str, Any]:
        """Files count by their content, so they may move."""
        train = self.data.train
        assert train is not None
        contents = {
            "data.train": f"{len(train)} rows, content {train.fingerprint}",
            "reward code": self.env.source_code(),
        }
        if (template := self.config.model.chat_template) and "{" not in template:
            contents["model.chat_template"] = Path(template).read_text(encoding="utf-8")
        return concealed(identity(self.config, contents))

    def plan(self) -> str:
        config, algorithm, data = self.config, self.config.algorithm, self.data
        unread = "on the hub, and not read in a dry run"
        validation = config.data.validation or (config.data.validation_fraction and "held out of data.train")
        if validation and config.validation.max_prompts:
            validation = f"the first {config.validation.max_prompts} of {validation}"
        resumed = RunFolder(Path(str(config.run.dir))).checkpoints.newest().step
        lora = f", LoRA of rank {config.model.lora.rank}" if config.model.lora.rank else ""
        lines = {
            "run": f"{config.run.name} in {config.run.dir}" + (f", from step {resumed}" if resumed else ""),
            "model": f"{config.model.name} (dtype {config.model.dtype}{lora})",
            "train": f"{config.data.train or GENERATED}: {data.train or unread}",
            "validation": f"{validation}: {data.validation or unread}" if validation else "none",
            "steps": f"{config.run.steps}, each {algorithm.prompts_per_step} prompts x {algorithm.group_size} answers "
            f"of up to {config.generation.max_new_tokens} tokens",
            "algorithm": f"{algorithm.loss} loss, {algorithm.loss_normalization} mean, lr {config.optim.lr:g}, "
            f"KL {algorithm.kl_coef:g}, staleness {algorithm.max_staleness}",
            **{group: getattr(config, group)._target_ for group in ("env", "policy", "generation", "cluster")},
            **self._layout(),
            "logger": ", ".join(config.logger) or "none",
        }
        return concealed("\n".join(f"{name:<11} {text}" for name, text in lines.items()))

    def _layout(self) -> dict[str, str]:
        if (gpus := self.config.cluster.gpus_per_node) is None:  # known only once the run has its nodes
            return {}
        layout = plan_layout(self.config, gpus)
        return {"layout": str(layout)} | ({"memory": memory_estimate(self.config, layout)} if gpus else {})
