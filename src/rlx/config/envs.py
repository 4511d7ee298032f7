"""This module defines the options of the `env` group. An option's keys are the keyword arguments of its class."""

from dataclasses import dataclass, field
from typing import Any

from rlx.config.fields import MISSING, Component, Section, key

ANSWER_IN_TAGS = "Put your final answer, and nothing else, between <answer> and </answer>."


@dataclass
class MathConfig(Component):
    """These are the keys of `env=math`."""

    _target_: str = "rlx.envs.math.MathEnv"

    workers: int = key(2, "processes that compare answers", ge=1)
    timeout: float = key(5.0, "seconds for one comparison, after which the answer scores 0", gt=0)
    worked_example: bool = key(True, "whether each generated problem follows one that is solved in a line")


@dataclass
class SudokuConfig(Component):
    """These are the keys of `env=sudoku`."""

    _target_: str = "rlx.envs.sudoku.SudokuEnv"

    size: int = key(4, "side of the grid: 4, 6 or 9")
    blanks: int | None = key(None, "empty cells in a generated puzzle; null is half of them", ge=1)
    puzzles: int = key(1000, "puzzles generated for training; a tenth as many are for validation", ge=1)


@dataclass
class ReasoningGymConfig(Component):
    """These are the keys of `env=reasoning_gym`."""

    _target_: str = "rlx.envs.reasoning_gym.env.ReasoningGymEnv"

    datasets: list[str] = key([], "names of reasoning-gym's data sets, such as [chain_sum,gcd]")
    settings: dict[str, Any] = key({}, "the library's settings for each data set, such as chain_sum.max_terms=3")
    train_size: int = key(1000, "tasks generated for training, shared evenly by the data sets", ge=1)
    validation_size: int = key(100, "tasks generated for validation, shared likewise", ge=1)
    seed: int = key(0, "chooses the tasks, which run.seed does not")
    instruction: str | None = key(ANSWER_IN_TAGS, "text that follows each question; null is none")
    worked_examples: int = key(0, "solved tasks of the same data set before each question, as earlier turns", ge=0)
    partial_credit: bool = key(True, "whether the library's scores below 1 count; if not, they are 0")
    workers: int = key(2, "processes that score answers", ge=1)
    timeout: float = key(5.0, "seconds of processor time to score an answer, after which it scores 0", gt=0)


@dataclass
class FunctionConfig(Component):
    """These are the keys of `env=function`."""

    _target_: str = "rlx.envs.function.FunctionEnv"

    reward: str = key(MISSING, "dotted path of f(completion, row) -> float, or of a batch function as TRL's")
    reward_args: dict[str, Any] = key({}, "keyword arguments of env.reward")
    workers: int = key(8, "calls in progress at once; 1 suits a function that is not thread-safe", ge=1)


@dataclass
class PromptsConfig(Component):
    """These are the keys of `env=prompts`."""

    _target_: str = "rlx.envs.prompts.PromptsEnv"


@dataclass
class SandboxConfig(Section):
    """These are the keys under `env.sandbox`, which say where the model's code runs and with which limits."""

    backend: str = key(
        "bubblewrap",
        "where the model's code runs; none isolates nothing; a task's image always runs under Apptainer",
        choices=("bubblewrap", "remote", "none"),
    )
    url: str | None = key(None, "for backend=remote, the URL of a NeMo-Skills sandbox server, or several with commas")
    python: str | None = key(None, "the interpreter inside, with its packages; null is the one that runs rlx")
    timeout: float = key(10.0, "seconds for one command", gt=0)
    memory_mb: int = key(2048, "the memory limit of each process in a sandbox, and of all together", ge=256)
    disk_mb: int = key(512, "the limit on the files that a sandbox writes, which are held in memory", ge=1)
    overlay: bool = key(False, "under Apptainer, hold those files in a file in TMPDIR instead of in its small tmpfs")
    max_processes: int = key(64, "most processes and threads in a sandbox", ge=8)
    max_output: int = key(4000, "bytes of a command's output that the model sees, from its start and its end", ge=16)
    max_concurrent: int = key(32, "sandboxes at a time on each node; further episodes wait", ge=1)


@dataclass
class ToolsConfig(Component):
    """These are the keys of `env=tools`."""

    _target_: str = "rlx.envs.tools.ToolsEnv"

    python_tool: bool = key(True, "offer a stateful Python interpreter, in a sandbox")
    tools: list[str] = key([], "dotted paths of your own functions to offer")
    reward: str | None = key(None, "dotted path of f(completion, row) for the last answer; null grades it as maths")
    reward_args: dict[str, Any] = key({}, "keyword arguments of env.reward")
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)


@dataclass
class SweConfig(Component):
    """These are the keys of `env=swe`."""

    _target_: str = "rlx.envs.swe.env.SweEnv"

    repos: str = key(".", "the folder that holds a git clone at each row's `repo`")
    image: str | None = key(None, "each row's Apptainer image, such as images/{image_name}.sif; null is its own")
    test_timeout: float = key(300.0, "seconds for a task's tests, after which it scores 0", gt=0)
    sandbox: SandboxConfig = field(default_factory=SandboxConfig)


@dataclass
class GymConfig(Component):
    """These are the keys of `env=gym`."""

    _target_: str = "rlx.envs.gym.env.GymEnv"

    configs: list[str] = key([], "Gym's YAML files for the servers to start, found here or in Gym's package")
    overrides: dict[str, Any] = key({}, "values that override those in env.configs")
    agent: str | None = key(None, "Gym's agent for rows that name none; null is the only agent")
    url: str | None = key(None, "the head server of a running Gym, to use instead of starting one")
    python: str | None = key(None, "the interpreter that has nemo-gym; null is .venvs/gym/bin/python")
    venvs: str | None = key(None, "a folder of prebuilt virtualenvs, each at KIND/NAME/.venv")
    start_timeout: float = key(600.0, "seconds for Gym to become ready", gt=0)
