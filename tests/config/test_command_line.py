import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rlx import runner
from rlx.config.clusters import ClusterConfig
from rlx.config.schema import all_keys
from rlx.config.store import group_options
from tests.support.runs import ROOT, metrics

QUICK = ("+recipe=quickstart", "dry_run=true")


def recipe(name, text):
    path = Path("recipes", f"{name}.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def composed(rlx, monkeypatch):
    """The Config that a command line hands to the runner."""

    def compose(*arguments):
        configs = []
        monkeypatch.setattr(runner, "launch", lambda config, command: configs.append(config))
        compose.output = rlx(*arguments)
        return configs[0]

    return compose


RECIPES = [
    pytest.param(path.stem, marks=[pytest.mark.system] if "reasoning_gym" in path.stem else [])  # it needs its extra
    for path in sorted((ROOT / "recipes").glob("*.yaml"))
]


@pytest.mark.parametrize("name", RECIPES)
def test_every_shipped_recipe_passes_a_dry_run_which_writes_nothing(rlx, name):
    earlier_stage = ["model.name=org/model"] * name.startswith("sudoku_")
    assert f"run         {name} in runs/{name}" in rlx(f"+recipe={name}", "dry_run=true", *earlier_stage)
    assert not list(Path().iterdir())


GYM = "env=gym env.configs=[resources_servers/mcqa/configs/mcqa.yaml]"
MISTAKES = {
    "optim.lrr=1": "Unknown key optim.lrr. Did you mean optim.lr?",
    "+optim.lrr=1": "Unknown key optim.lrr. Did you mean optim.lr?",
    "++optm.lr=1": "Unknown key optm.lr. Did you mean optim.lr?",
    "lr=1": "Unknown key lr. Did you mean optim.lr?",
    "algorithm.temperature=1": "Did you mean validation.temperature or generation.temperature?",
    "+model.lora.rnk=1": "Did you mean model.lora.rank?",
    "+env.size=4": "env.size belongs to env=sudoku",
    "+logger.project=x": "Did you mean logger.wandb.project?",
    "logger.wandb.project=x": "Choose logger=wandb",
    "algoritm=dapo": "Did you mean algorithm?",
    "algorithm=dapoo": "Did you mean dapo?",
    "generation=other": "Choose from: torch, vllm",
    "algorithm=null": "A group takes the name of an option",
    "logger=wanb": "Did you mean wandb?",
    "optim.lr=fast": "optim.lr: Value 'fast'",
    "optim.lr=-1": "optim.lr=-1.0: the value should be greater than or equal to 0",
    "optim.lr=nan": "optim.lr=nan",
    "optim.lr=1,2": "Add -m",
    "run.steps=0": "run.steps=0",
    "run.steps=null": "run.steps",
    "run.steps": "Cannot read `run.steps`",
    "run.steps=${nowhere}": "run.steps: Interpolation key 'nowhere' not found",
    "model.dtype=float16": "Did you mean bfloat16?",
    "generation.temperature=0": "generation.temperature=0.0",
    "generation.top_k=1": "leaves the sampler no choice",
    "generation.top_k=1025": "above the limit of 1024",
    "generation.python=nowhere/python": "is not a program",
    "model.max_seq_len=16": "leaves no room for a prompt",
    "model.name=./nowhere": "model.name: ./nowhere does not exist",
    "model.chat_template=chat.jinja": "model.chat_template: chat.jinja does not exist",
    "model.lora.alpha=3": "Set model.lora.rank",
    "data.train=trian.jsonl": "data.train: trian.jsonl does not exist. Did you mean train.jsonl?",
    "data.train=data/train.jsonl": "data.train: data/train.jsonl does not exist",
    "data.train=*.parquet": "no data file matches",
    "data.train=null": "data.train is not set",
    "data.validation_fraction=0.1": "both set",
    "data.prompt_template=plain": "has no {prompt}",
    "data.prompt_key=promt": "Did you mean prompt?",
    "algorithm.group_size=1": "nothing to compare a reward with",
    "algorithm.minibatches=49": "more than the 48 episodes",
    "algorithm.loss=gspo": "Set algorithm.loss_normalization=sequence",
    "algorithm=cispo algorithm.dual_clip=3": "does not apply",
    "algorithm.max_staleness=1 algorithm.importance_correction=none": "Set algorithm.importance_correction",
    "algorithm.importance_max=3": "need algorithm.importance_correction",
    "algorithm.reward_target_range=[1,0]": "is empty",
    "validation.samples_per_prompt=4": "Set validation.temperature",
    "checkpoint.metric=val/rewards": "Did you mean val/reward?",
    "cluster.time=4h": "is not a time limit",
    "policy.workers=3 policy.tensor_parallel=2": "does not divide the 3 training ranks",
    "policy.sequence_parallel=true": "over the ranks of policy.tensor_parallel",
    "generation.tensor_parallel=2": "choose vllm, sglang or trtllm",
    "generation=vllm generation.engine_args.vllm.max_model_len=9": "Use model.max_seq_len",
    "generation=vllm generation.engine_args.quantization=fp8": "Put options under: vllm",
    "generation=vllm generation.temperature=3": "temperatures up to 2",
    "generation=sglang generation.tensor_parallel=3 cluster.gpus_per_node=8": "does not divide a node's 8 GPUs",
    "cluster.nodes=2": "Choose cluster=ray",
    "cluster=ray cluster.nodes=2": "Give its HOST:PORT in cluster.address",
    "cluster=ray cluster.address=head": "is not HOST:PORT or auto",
    "algorithm=async_grpo cluster.gpus_per_node=4 policy.workers=4": "need 5 GPUs",
    "rewards.a=1": "rewards.a takes keys",
    "rewards.a.wieght=1": "Did you mean rewards.a.weight?",
    "rewards.a.url=localhost": "is not a URL",
    "rewards.a.url=http://host/v1": "rewards.a.model is not set",
    "rewards.a.function=json.dumps": "It must take (completion, row)",
    "rewards.a.model=./nowhere": "does not exist",
    "rewards.a.weight=1 rewards.a.envs=[maths]": "Did you mean math?",
    "data.sources.a.train=generated": "takes the place of data.train",
    "data.sources.a.env.kind=sudokoo": "Did you mean sudoku?",
    "data.sources.a.env.kind=sudoku data.sources.a.env.sise=4": "Did you mean data.sources.a.env.size?",
    "algorithm.combine_rewards=gdpo": "Name them under rewards",
    "algorithm=eval run.accept_changes=true": "cannot mix settings",
    "model.masked=true": "choose just_grpo",
    "algorithm=just_grpo generation.order=confidence": "exact only from left to right",
    "algorithm=just_grpo generation.block_size=4 generation.steps_per_block=5": "above the 4 tokens of a block",
    "algorithm=just_grpo model.block_causal=true": "Set generation.block_size",
    "algorithm=just_grpo algorithm.loss_normalization=sequence": "must be a sum over tokens",
    "algorithm=just_grpo policy=megatron": "trains under policy=fsdp",
    "algorithm=just_grpo generation=vllm": "must be a fork",
    "algorithm=just_grpo generation=trtllm": "decodes no masked model",
    "algorithm=diffu_grpo generation=sglang generation.python=sh algorithm.max_staleness=1": "half-filled canvas",
    "env=function": "env.reward is not set",
    "env=function env.reward=score": "is not a dotted path",
    "env=function env.reward=nowhere.score": "no module nowhere",
    "env=function env.reward=json.dump_s": "Did you mean dumps?",
    "env=function env.reward=json.dumps": "It must take (completion, row)",
    "env=gym": "env=gym needs env.configs",
    f"{GYM} data.train=generated:rlx.examples.lookup.tasks": "no 'responses_create_params'",
    f"{GYM} data.system_prompt=x": "data.system_prompt does not apply",
    "env=tools env.python_tool=false": "env=tools needs tools",
    "env=tools env.tools=[rlx.examples.lookup.rooms]": "Did you mean room?",
    "env=tools env.sandbox.backend=remote": "go together",
    "env=tools env.sandbox.timout=1": "Did you mean env.sandbox.timeout?",
    "env=swe data.train=generated:rlx.examples.lookup.tasks": "no 'problem_statement'",
    "env=sudoku env.size=5": "Choose 4, 6 or 9",
    "env._target_=collections.Counter": "subclass of rlx.Env",
    "policy._target_=nowhere.Policy": "no module nowhere",
    "policy._target_=rlx.cluster.local.LocalCluster policy.colour=3": "has no argument colour",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_remedy(rlx, mistake):
    Path("train.jsonl").touch()
    output = rlx("+recipe=quickstart", *mistake.split(), status=2)
    assert MISTAKES[mistake] in output
    assert len(output.splitlines()) <= 4
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [quickstart]\noptim: {lrr: 1}", "Unknown key optim.lrr. Did you mean optim.lr?"),
        ("defaults: [quickstart]\noptimizer: {lr: 1}", "Unknown key optimizer.lr. Did you mean optim.lr?"),
        ("defaults: [quickstart]\nrun: {steps: many}", "run.steps"),
        ("defaults: [quickstart]\noptim: 3", "optim takes keys"),
        ("defaults: [quickstrat]", "Did you mean quickstart?"),
        ("defaults: [mine]", "extends itself"),
        ("defaults: [override /env: sudokoo]", "Did you mean sudoku?"),
        ("env: sudoku", "defaults: [override /env: sudoku]"),
        ("model:\n  name: a\n name: b", "line 3"),
        ("defaults: [quickstart, null]", "`defaults:` holds null"),
        ("optim.lr: 0.1", "indent lr below `optim:`"),
        ("- a list", "must hold sections"),
        ("run: {steps: 1}", "model.name is not set"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_and_harms_no_other_recipe(rlx, text, message):
    recipe("mine", text)
    assert message in rlx("+recipe=mine", status=2)
    assert "steps       20" in rlx(*QUICK)


def test_a_key_that_nothing_reads_is_pointed_out(rlx):
    assert "algorithm.kl_estimator has no effect without algorithm.kl_coef" in rlx(*QUICK, "algorithm.kl_estimator=k2")
    assert "no effect" not in rlx(*QUICK, "algorithm=reinforce_pp")


def test_an_error_in_a_users_environment_names_its_line(rlx):
    Path("faulty.py").write_text(
        "import rlx\nclass Env(rlx.Env):\n    async def play(self, task, chat): ...\n"
        "    def generate(self, split):\n        yield from open('nowhere.txt')\n"
    )
    output = rlx(*QUICK, "env._target_=faulty.Env", status=2)
    assert all(text in output for text in ("FileNotFoundError", "nowhere.txt", "faulty.py, line 5"))


def test_all_mistakes_are_listed_at_once(rlx):
    output = rlx(*QUICK, "optim.lrr=1", "algorithm.group_size=0", "run.seed=-1", status=2)
    assert all(key in output for key in ("optim.lrr", "algorithm.group_size", "run.seed"))


@pytest.mark.parametrize("arguments", ["dry_run=true", "+optim.lrr=1", "data.train=missing.jsonl", "--help"])
def test_checking_imports_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "rlx", "+recipe=quickstart", arguments]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert "hydra" in imported
    assert not {"torch", "transformers"} & imported
    assert "Traceback" not in errors


def test_help_lists_every_recipe_option_and_key(rlx):
    recipe("mine", "# My own experiment.\n")
    output = rlx("--help")
    assert all(
        name in output for name in ["My own experiment.", "quickstart", *group_options("algorithm"), *all_keys()]
    )


def test_precedence_is_command_line_then_recipe_then_its_base_then_preset(composed):
    recipe("team/mine", "defaults: [/recipe/quickstart, override /algorithm: dapo]\nrun: {steps: 1000, seed: 5}")
    recipe("debug", "run: {steps: 2}")
    for arguments in (
        ["+recipe=team/mine", "run.steps=2"],
        ["run.steps=2", "recipe=team/mine"],
        ["+recipe=[team/mine,debug]"],
    ):
        config = composed(*arguments)
        assert (config.run.steps, config.run.seed, config.optim.lr, config.algorithm.clip_high) == (2, 5, 1e-5, 0.28)
    config = composed("optim.lr=3e-6", "algorithm=gspo", "+recipe=team/mine")
    assert (config.optim.lr, config.algorithm.loss, config.algorithm.prompts_per_step) == (3e-6, "gspo", 6)


def test_a_recipes_logger_can_be_turned_off(composed):
    recipe("mine", "defaults: [quickstart, override /logger: [wandb]]\nlogger: {wandb: {project: p}}")
    assert composed("+recipe=mine").logger["wandb"].project == "p"
    assert composed("+recipe=mine", "logger=null").logger == {}


def test_a_users_recipe_replaces_a_shipped_one(composed):
    recipe("quickstart", "model: {name: my/model}\ncluster:\n  time: 4:00:00")
    config = composed("+recipe=quickstart")
    assert (config.model.name, config.cluster.seconds) == ("my/model", 4 * 3600)


def test_swapping_a_group_names_what_no_longer_applies_and_what_overrides_the_preset(composed):
    recipe("mine", "defaults: [grpo_sudoku]\nalgorithm: {clip_high: 0.25}")
    config = composed("+recipe=mine", "env=math", "algorithm=dapo")
    assert (config.env._target_, config.algorithm.clip_high) == ("rlx.envs.math.MathEnv", 0.25)
    assert "no longer apply: env.size" in composed.output
    assert "algorithm.clip_high=0.25 overrides the 0.28 of dapo" in composed.output


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("5", 300), ("5:30", 330), ("04:00:00", 14400), ("1-2", 93600), ("1-2:03", 93780), ("1-00:00:01", 86401)],
)
def test_time_is_read_as_slurm_reads_it(time, seconds):
    assert ClusterConfig(time=time).seconds == seconds


def test_a_users_own_classes_get_their_own_arguments(rlx, small):
    Path("own_parts.py").write_text(
        "import rlx\n"
        "from rlx.policy.fsdp import FsdpPolicy\n"
        "class Fixed(rlx.Env):\n"
        "    def __init__(self, value, timeout=7):\n"
        "        self.value = value + timeout\n"
        "    async def play(self, task, chat):\n"
        "        await chat.complete(task.messages)\n"
        "        return rlx.Reward(self.value, {'part': 2})\n"
        "class Greeter(FsdpPolicy):\n"
        "    def __init__(self, config, greeting, **context):\n"
        "        print(greeting, config.micro_batch_tokens)\n"
        "        super().__init__(config, **context)\n"
    )
    recipe("own", "env: {_target_: own_parts.Fixed, value: 3}\npolicy: {_target_: own_parts.Greeter, greeting: hi}")
    arguments = ["+recipe=own", *(argument for argument in small if not argument.startswith("env"))]
    assert "Did you mean value?" in rlx(*arguments, "+env.valu=1", status=2)
    assert "hi 99" in rlx(*arguments, "policy.micro_batch_tokens=99")
    assert (metrics("run")[0]["train/reward"], metrics("run")[0]["train/reward/part"]) == (10, 2)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["env"] == {"_target_": "own_parts.Fixed", "value": 3}
