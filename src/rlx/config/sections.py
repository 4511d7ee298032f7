"""This module defines the sections that every run has, whichever algorithm and backends it chooses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlx.config.fields import MISSING, Component, Section, key

GENERATED = "generated"
STEPS_FROM_EPOCHS = 0  # the value of run.steps until the data has been read, where run.epochs alone sets the length

_BETAS, _EPS = (0.9, 0.999), 1e-8  # AdamW's
_UNLESS_SET = "unless this is set, another optimizer than AdamW has its own default"


@dataclass
class LoraConfig(Section):
    """This is `model.lora`, the adapters that are trained in place of all weights."""

    rank: int = key(0, "rank of the LoRA adapters; 0 trains all weights", ge=0)
    alpha: float | None = key(None, "adapters are scaled by alpha / rank; null is twice the rank", gt=0)
    targets: list[str] = key([], "names of the modules to adapt; empty is every linear layer but the output head")
    strict_targets: bool = key(True, "targets reach fused experts too, and one that adapts nothing is refused")


@dataclass
class ModelConfig(Section):
    """This is `model`: the model that a run starts from, and how it is loaded."""

    name: str = key(MISSING, "a hub id, a folder, a checkpoint, or for eval RUN/checkpoints/*", min_length=1)
    revision: str | None = key(None, "a branch, tag or commit of that hub id; null is the main branch", min_length=1)
    dtype: str = key(
        "auto",
        "the precision of the forward and backward passes; auto is bfloat16 on a GPU, else float32",
        choices=("auto", "float32", "bfloat16"),
    )
    router_dtype: str = key(
        "float32",
        "the precision in which a mixture of experts chooses its experts; model is that of model.dtype",
        choices=("float32", "model"),
    )
    save_dtype: str = key(
        "float32",
        "the dtype of the weights in model/; source keeps that of each weight in the starting model",
        choices=("float32", "bfloat16", "source"),
    )
    max_seq_len: int | None = key(None, "most tokens of prompt and answer together; null is the model's limit", ge=2)
    tokenizer: str | None = key(None, "a hub id or a folder; null is the model's own")
    chat_template: str | None = key(None, "a Jinja file or Jinja text; null is the tokenizer's, or plain text")
    chat_template_kwargs: dict[str, Any] = key({}, "variables for the chat template, such as enable_thinking")
    config_overrides: dict[str, Any] = key({}, "values that replace those in the model's config.json")
    trust_remote_code: bool = key(False, "run the Python code that comes with the model")
    allow_missing_weights: bool = key(False, "weights that the model's files lack start at random; false refuses them")
    masked: bool | None = key(
        None, "whether it is a masked-diffusion model; null goes by the algorithm, mask_token and config.json"
    )
    mask_token: str | None = key(None, "a masked model's mask, as text or an id; null is the tokenizer's or config's")
    block_causal: bool = key(False, "a masked model's block sees only itself and what comes before it")
    lora: LoraConfig = field(default_factory=LoraConfig)

    def auxiliary(self, name: str) -> "ModelConfig":
        """Return the config of another model of the run, such as a teacher."""
        return ModelConfig(
            name, dtype=self.dtype, router_dtype=self.router_dtype, trust_remote_code=self.trust_remote_code
        )


@dataclass
class RowsConfig(Section):
    """These are the keys that name a data set and its columns, which `data` and its sources share."""

    train: str | None = key(
        None, f"a file, a folder, a glob, ORG/NAME:CONFIG@SPLIT on the hub, or {GENERATED}[:FUNCTION]"
    )
    validation: str | None = key(None, "the validation data, in any form that train takes; null is none")
    validation_fraction: float = key(0.0, "validate on this share of data.train, held out by prompt", ge=0, lt=1)
    prompt_key: str | None = key(None, "the column with the prompt, as text or messages; null tries the usual names")
    answer_key: str | None = key(None, "the column with the answer; null tries the usual names")
    chosen_key: str | None = key(None, "the column with a pair's better answer; null tries the usual names")
    rejected_key: str | None = key(None, "the column with a pair's worse answer; null tries the usual names")
    prompt_template: str | None = key(None, "the last user message, made of text, {prompt} and any {column}")
    system_prompt: str | None = key(None, "a system message for prompts that have none")


@dataclass
class SourceConfig(RowsConfig):
    """This is an entry of `data.sources`."""

    weight: float = key(1.0, "the source's share of the training tasks, relative to the other sources' weights", ge=0)
    env: Any = key(
        None, "the source's environment, as {kind: NAME} with that env's keys, or a _target_; null is the run's"
    )


@dataclass
class DataConfig(RowsConfig):
    """This is `data`: the tasks for training and validation, and their order."""

    shuffle: bool = key(True, "a new order in each epoch; false keeps the order of the files")
    select_split: bool = key(True, "of files whose names say train, validation or test, read only the split's own")
    template_columns: bool = key(True, "fill {column} in prompt templates; false leaves all but {prompt} as text")
    hold_out_by: str = key(
        "prompt",
        "validation_fraction keeps rows together that share the whole prompt, or its own column",
        choices=("prompt", "prompt_column"),
    )
    sources: dict[str, Any] = key({}, "several data sets by name, to train on or only to validate on")

    @property
    def validates(self) -> bool:
        return any(rows.validation or rows.validation_fraction for rows in [self, *self.sources.values()])


@dataclass
class OptimConfig(Component):
    """This is `optim`: the optimizer and the schedule of its learning rate."""

    _target_: str = key("torch.optim.AdamW", "a torch optimizer; further keys under optim are its arguments")
    lr: float = key(1e-6, "the peak learning rate", ge=0)
    beta1: float | None = key(_BETAS[0], f"decay of the first moment; {_UNLESS_SET}", ge=0, lt=1)
    beta2: float | None = key(_BETAS[1], f"decay of the second moment; {_UNLESS_SET}", ge=0, lt=1)
    eps: Any = key(_EPS, f"added to the denominator; {_UNLESS_SET}")  # a list for Adafactor
    weight_decay: float = key(0.0, "the optimizer's weight decay, which is decoupled in AdamW", ge=0)
    decay_norms: bool = key(False, "weight decay shrinks norms and biases too")
    max_grad_norm: float | None = key(1.0, "clip the gradient to this norm; null does not clip", gt=0)
    warmup_steps: int = key(0, "steps over which the learning rate rises to its peak", ge=0)
    schedule: str = key(
        "constant", "how the learning rate decays after the warm-up", choices=("constant", "linear", "cosine")
    )
    min_lr_ratio: float = key(0.0, "the final learning rate, as a fraction of the peak", ge=0, le=1)

    @property
    def is_plain_adamw(self) -> bool:
        return self._target_ == OptimConfig._target_ and not self.extra_arguments

    @property
    def adam_betas(self) -> tuple[float, float]:
        return _BETAS[0] if self.beta1 is None else self.beta1, _BETAS[1] if self.beta2 is None else self.beta2

    @property
    def adam_eps(self) -> float:
        return _EPS if self.eps is None else float(self.eps)


@dataclass
class RolloutConfig(Section):
    """This is `rollout`: where episodes are played, their limits, and what happens when they fail."""

    workers: int | None = key(
        None, "processes that play episodes; null is one on each node for built-in environments", ge=1, le=1024
    )
    max_turns: int = key(64, "answers in one episode, after which it ends as truncated", ge=1)
    timeout: float = key(600.0, "seconds an episode may go without calling the model or ending", gt=0)
    retries: int = key(1, "further tries for an episode that raises or times out", ge=0)
    max_failed_groups: int = key(
        8, "stop once every episode has failed in so many groups of an environment in a row", ge=1
    )
    max_failure_rate: float = key(
        0.4, "stop once more than this share of an environment's latest episodes has failed", ge=0, le=1
    )
    max_skipped_groups: int = key(1000, "stop once the environment has raised rlx.Skip on so many tasks in a row", ge=1)
    failure_reward: float | None = key(None, "train a failed episode with this reward; null leaves it out")


@dataclass
class EndpointConfig(Section):
    """This is `endpoint`, the OpenAI-compatible server through which external agents call the policy."""

    host: str = key(
        "127.0.0.1", "where the endpoint for external agents listens, if an environment uses it", min_length=1
    )
    port: int = key(0, "the endpoint's port; 0 is any free one", ge=0, le=65535)
    max_request_mb: int = key(32, "the largest request that the endpoint accepts", ge=1)


@dataclass
class ValidationConfig(Section):
    """This is `validation`: how many prompts are validated on, and how their answers are sampled."""

    max_prompts: int | None = key(None, "validate on so many prompts, the first of each benchmark; null is all", ge=1)
    samples_per_prompt: int = key(1, "answers for each prompt", ge=1)
    temperature: float = key(0.0, "the sampling temperature in validation; 0 is greedy", ge=0)
    top_p: float = key(1.0, "sample from the most probable tokens that hold this much probability", gt=0, le=1)
    top_k: int | None = key(None, "sample from so many of the most probable tokens", ge=1)
    by_reward: bool = key(False, "under sft and dpo, also sample answers and score them, as an RL run does")
    answer_key: str | None = key(
        None, "with by_reward, the reference's column; null tries the usual names, then the demonstration", min_length=1
    )

    def indices(self, tasks: int) -> range:
        """Return the indices of the tasks to validate on, in a set of so many."""
        return range(min(tasks, self.max_prompts or tasks))


@dataclass
class CheckpointConfig(Section):
    """This is `checkpoint`: when checkpoints are saved, and which are kept."""

    every: int = key(10, "save every so many steps and at the end; 0 saves only when the run is stopped early", ge=0)
    keep_top_k: int | None = key(2, "keep the best so many, and the newest; null keeps all", ge=0)
    metric: str | None = key(None, "what ranks checkpoints; null is val/reward, or the algorithm's held-out loss")
    mode: str | None = key(
        None, "whether a high or a low metric is best; null is min for a loss or a KL, else max", choices=("max", "min")
    )


@dataclass
class RunConfig(Section):
    """This is `run`: its name, its length, its seed and its folder."""

    name: str | None = key(None, "names the run folder and the W&B run; null is the recipe's name", min_length=1)
    steps: int = key(100, "training steps in the run, over as many epochs as they take", ge=1)
    epochs: float | None = key(None, "length in passes over the training data, in place of run.steps", gt=0)
    stop_at: float | None = key(None, "finish once checkpoint.metric has reached this value")
    patience: int | None = key(None, "finish once so many values of checkpoint.metric in a row were no better", ge=1)
    callbacks: list[str] = key([], "dotted paths of f(step, metrics), which may add metrics, or return True to finish")
    seed: int = key(0, "decides the data order, the sampling and any new weights", ge=0)
    validate_every: int = key(10, "steps between validations; the first and last always validate", ge=0)
    dir: str | None = key(None, "the run folder; an existing one is resumed; null is a new one under runs/")
    save_rollouts_every: int = key(1, "save the training rollouts of every Nth step; 0 saves none", ge=0)
    save_rollout_groups: int | None = key(None, "save at most so many groups of a step, at random; null is all", ge=1)
    save_tokens: bool = key(False, "add token ids, loss masks and any kept sets to the saved rollouts")
    profile: list[int] = key([], "steps for which each rank writes a torch profiler trace to profiles/")
    accept_changes: bool = key(False, "resume although the model, data, reward, algorithm or optimizer changed")

    def prompts_in_epochs(self, tasks: int) -> int:
        """Return how many prompts `epochs` are, of so many tasks. Rounding keeps 1.1 x 100 from being 111."""
        return max(1, math.ceil(round((self.epochs or 0) * tasks, 6)))

    def length_problems(self) -> Iterator[str]:
        if outside := [step for step in self.profile if not 1 <= step <= self.steps]:
            yield f"run.profile names step {outside[0]}, and the run has steps 1 to {self.steps}. Choose among those."
