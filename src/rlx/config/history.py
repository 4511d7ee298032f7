"""This module lists the changes to the config since the first release, so that stored runs keep their values.

Append one line to CHANGES for each new key, changed default or moved class. Never remove or reorder a line: a run
records how many there were when it began. tests/config/test_history.py fails until the line is there.

A key of a named reward is written without the name (`rewards.timeout`). A source's keys are written as `data.KEY`,
and those of its environment as `env.KEY`.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Added:
    """This is a new key.

    A run that began before it gets `earlier`, the value under which rlx behaves as it did then.
    """

    key: str
    default: Any
    earlier: Any


@dataclass(frozen=True)
class Changed:
    """This is a new default, in a schema, a preset or a shipped recipe. A run that began with `earlier` keeps that."""

    key: str
    default: Any
    earlier: Any
    in_recipe: bool = False  # whether a shipped recipe sets the new value; any other recipe's value is the user's


@dataclass(frozen=True)
class Moved:
    """A built-in class has a new path. The old one stands in each stored config.yaml, and in copies of those."""

    earlier: str
    path: str


_JUDGE_PROMPT = (
    "Rate how well the response serves the request, from 0 (useless) to 10 (perfect).\n\n"
    "<request>\n{prompt}\n</request>\n\n<response>\n{completion}\n</response>\n\n"
)

CHANGES: list[Added | Changed | Moved] = [
    Added("cluster.gpu_memory_gb", default=None, earlier=None),
    Changed("cluster.sync_bucket_mb", default=None, earlier=256.0),
    Changed("policy.activation_checkpointing", default=None, earlier=False),
    Added("env.sandbox.overlay", default=False, earlier=False),
    Changed("env.image", default="images/{image_name}.sif", earlier=None, in_recipe=True),
    Changed("env.test_timeout", default=1800, earlier=300.0, in_recipe=True),
    Changed("env.sandbox.disk_mb", default=4096, earlier=512, in_recipe=True),
    Changed("env.sandbox.max_processes", default=1024, earlier=64, in_recipe=True),
    Added("rollout.max_failure_rate", default=0.4, earlier=1.0),
    Added("rewards.patience", default=300.0, earlier=300.0),
    Changed(
        "rewards.prompt",
        default=_JUDGE_PROMPT + 'End your reply with a line of the form "Rating: N", and write nothing after it.',
        earlier=_JUDGE_PROMPT + "End your reply with the rating, as a bare number.",
    ),
    Changed("algorithm.reward_source_range", default=None, earlier=[0.0, 1.0]),
    Added("algorithm.overlong_scope", default="turn", earlier="episode"),
    Changed("algorithm.minibatches", default=0, earlier=1),
    Added("algorithm.quantized_sampler", default=None, earlier=False),
    Added("data.chosen_key", default=None, earlier=None),
    Added("data.rejected_key", default=None, earlier=None),
    Added("data.select_split", default=True, earlier=False),
    Added("data.template_columns", default=True, earlier=False),
    Added("data.hold_out_by", default="prompt", earlier="prompt_column"),
    Added("env.worked_example", default=True, earlier=False),
    Added("model.revision", default=None, earlier=None),
    Added("model.save_dtype", default="float32", earlier="float32"),
    Added("optim.decay_norms", default=False, earlier=True),
    Added("model.lora.strict_targets", default=True, earlier=False),
    Added("model.allow_missing_weights", default=False, earlier=True),
    Moved("rlx.trainers.rl.RLTrainer", "rlx.trainers.rl.train"),
    Moved("rlx.trainers.ppo.PpoTrainer", "rlx.trainers.rl.train"),
    Moved("rlx.trainers.distill.DistillTrainer", "rlx.trainers.rl.train"),
    Moved("rlx.trainers.just_grpo.JustGrpoTrainer", "rlx.trainers.rl.train"),
    Moved("rlx.trainers.supervised.SftTrainer", "rlx.trainers.supervised.train"),
    Moved("rlx.trainers.supervised.DpoTrainer", "rlx.trainers.supervised.train"),
    Moved("rlx.trainers.supervised.RmTrainer", "rlx.trainers.supervised.train"),
    Moved("rlx.trainers.evaluation.Evaluator", "rlx.trainers.evaluation.evaluate"),
    # These are new to algorithm=ppo. A run of algorithm=distill has always stored them.
    Added("algorithm.teacher", default=None, earlier=None),
    Added("algorithm.top_k", default=None, earlier=None),
    Added("algorithm.forward_share", default=0.0, earlier=0.0),
    Added("algorithm.reward_weight", default=1.0, earlier=1.0),
    Added("vars", default={}, earlier={}),
    Added("run.epochs", default=None, earlier=None),
    Added("run.stop_at", default=None, earlier=None),
    Added("run.patience", default=None, earlier=None),
    Added("run.callbacks", default=[], earlier=[]),
    Added("algorithm.entropy_coef", default=0.0, earlier=0.0),
    # These were refused in training, and so are missing from the identities of earlier runs.
    Added("generation.top_p", default=1.0, earlier=1.0),
    Added("generation.top_k", default=None, earlier=None),
    Added("algorithm.advantage", default=None, earlier=None),
    Added("algorithm.advantage_args", default={}, earlier={}),
    Added("algorithm.advantage_clip_low", default=None, earlier=None),
    Added("algorithm.advantage_clip_high", default=None, earlier=None),
    Added("algorithm.seq_logprob_error_threshold", default=None, earlier=None),
    Added("algorithm.seq_logprob_error_measure", default="mult_prob_error", earlier="mult_prob_error"),
    Added("env.reward_args", default={}, earlier={}),
    Added("rewards.args", default={}, earlier={}),
    Added("generation.thinking_budget", default=None, earlier=None),
    Added("optim._target_", default="torch.optim.AdamW", earlier="torch.optim.AdamW"),
    Added("validation.by_reward", default=False, earlier=False),
    Added("validation.answer_key", default=None, earlier=None),
    Added("rollout.max_skipped_groups", default=1000, earlier=1000),
    Added("algorithm.curriculum", default=False, earlier=False),
    Added("algorithm.curriculum_pass_reward", default=1.0, earlier=1.0),
    Added("algorithm.curriculum_decay", default=0.3, earlier=0.3),
    Added("algorithm.curriculum_min_probability", default=0.05, earlier=0.05),
    Added("policy.freeze_router", default=None, earlier=False),
    Added("policy.router_replay", default=False, earlier=False),
    Added("policy.router_bias_rate", default=0.0, earlier=0.0),
    Added("policy.router_balance_coef", default=0.0, earlier=0.0),
    Added("model.router_dtype", default="float32", earlier="model"),
    Added("policy.first_stage_layers", default=None, earlier=None),
    Added("policy.last_stage_layers", default=None, earlier=None),
    Added("rollout.workers", default=None, earlier=None),
    Added("run.save_rollouts_every", default=1, earlier=1),
    Added("run.save_rollout_groups", default=None, earlier=None),
]

# Runs of the first release name their algorithm and environment by these paths. Later runs store the option's name.
FIRST_RELEASE_OPTIONS = {
    "rlx.trainers.rl.RLTrainer": "grpo",
    "rlx.trainers.ppo.PpoTrainer": "ppo",
    "rlx.trainers.distill.DistillTrainer": "distill",
    "rlx.trainers.just_grpo.JustGrpoTrainer": "just_grpo",
    "rlx.trainers.supervised.SftTrainer": "sft",
    "rlx.trainers.supervised.DpoTrainer": "dpo",
    "rlx.trainers.supervised.RmTrainer": "rm",
    "rlx.trainers.evaluation.Evaluator": "eval",
    "rlx.envs.math.MathEnv": "math",
    "rlx.envs.sudoku.SudokuEnv": "sudoku",
    "rlx.envs.function.FunctionEnv": "function",
    "rlx.envs.prompts.PromptsEnv": "prompts",
    "rlx.envs.tools.ToolsEnv": "tools",
    "rlx.envs.swe.env.SweEnv": "swe",
    "rlx.envs.gym.env.GymEnv": "gym",
}
