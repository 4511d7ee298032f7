"""Whole runs under router replay."""

import asyncio
import itertools
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from rlx.config.engine_options import EngineOptions, check_route_options
from rlx.config.engines import SglangConfig, VllmConfig
from rlx.errors import RunError
from rlx.generation.torch.engine import TorchEngine
from rlx.models.routers import RouteRecorder
from rlx.policy.client import PolicyClient
from rlx.rollout.collector import RolloutCollector
from tests.support.engines import SIZES
from tests.support.gradients import group_normalized
from tests.support.masked import save_masked
from tests.support.models import gradient, load_plain, plain_logprobs, relative_error
from tests.support.policies import first_moment
from tests.support.runs import assert_agrees_after_real_updates, assert_same_run, metrics, read_jsonl
from tests.trainers.test_agents import talk

matrix, system = partial(pytest.param, marks=pytest.mark.matrix), partial(pytest.param, marks=pytest.mark.system)
EXPERTS = 4


@pytest.fixture
def replaying(small, tiny):
    return [*small, f"model.name={tiny('qwen3_moe')}", "policy.router_replay=true"]


@pytest.fixture
def three_turns(replaying):
    return [argument for argument in replaying if not argument.startswith("env")] + talk(3, "abcdefgh")


@pytest.fixture
def apart(monkeypatch):
    """The embedded engine takes the expert after each that its router chose, so only a replay gives its numbers."""
    record = RouteRecorder.__call__

    def shifted(self, layer, choice):
        return record(self, layer, replace(choice, own_ids=(choice.own_ids + 1) % EXPERTS))

    monkeypatch.setattr(RouteRecorder, "__call__", shifted)


def shifted_plain(folder):
    def shift(_, inputs, output):
        logits, _, ids = output
        return logits, logits.softmax(-1).gather(1, (ids + 1) % EXPERTS), (ids + 1) % EXPERTS

    model = load_plain(folder)
    assert not model.config.norm_topk_prob
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(shift)
    return model


def assert_replayed():
    rows = [row for row in metrics("run") if "train/loss" in row]
    assert max(row["train/logprob_error"] for row in rows) < 1e-4
    assert min(row["train/router_mismatch"] for row in rows if row["train/grad_norm"]) > 0.5


def test_over_three_turns_the_gradient_is_the_plain_one_with_the_samplers_routes(rlx, three_turns, tiny, apart):
    observed = ["run.steps=1", "optim.beta1=0", "optim.max_grad_norm=null", "policy.freeze_router=false"]
    output = rlx(*three_turns, *observed, "policy.activation_checkpointing=true", "generation.max_new_tokens=20")
    assert "the sampler's routes replayed" in output
    assert_replayed()

    lines, model = read_jsonl("run/rollouts/step_1.jsonl"), shifted_plain(tiny("qwen3_moe"))
    assert {line["turns"] for line in lines} == {3}
    assert "routed_experts" not in Path("run/rollouts/step_1.jsonl").read_text()
    groups = [[line["reward"] for line in group] for _, group in itertools.groupby(lines, lambda x: x["group_id"])]
    advantages = [advantage for rewards in groups for advantage in group_normalized(rewards)]
    losses = [
        -advantage * plain_logprobs(model, sequence["token_ids"], sequence["loss_mask"])
        for line, advantage in zip(lines, advantages, strict=True)
        for sequence in line["sequences"]
    ]
    torch.cat(losses).mean().backward()
    error = relative_error(first_moment("run/checkpoints/step_1/policy", model), gradient(model))
    print(f"relative error {error:.1e}, logprob error {metrics('run')[0]['train/logprob_error']:.1e}")
    assert error < 1e-4


@pytest.mark.system
def test_stale_episodes_keep_their_routes_through_syncs_and_a_resume(rlx, three_turns, apart, monkeypatch):
    next_batch, accumulate, buffered, trained = RolloutCollector.next_batch, PolicyClient.accumulate, [], []

    async def stopping_with_a_full_buffer(self, step):
        if step == 1:
            raise RunError("The test stops here.")
        groups = await next_batch(self, step)
        while len(self.rollout_buffer()) < 2:
            await asyncio.sleep(0.01)
        buffered.extend(each for group in self.rollout_buffer().values() for each in group.trajectories)
        return groups

    def noting(self, batch, loss):
        trained.extend(batch.samples)
        return accumulate(self, batch, loss)

    def routes(samples):
        return {sequence.routed_experts.tobytes() for sample in samples for sequence in sample.sequences}

    sizes = ["algorithm.prompts_per_step=2", "optim.lr=1e-2", "run.steps=4", "checkpoint.every=1"]
    with monkeypatch.context() as patch:
        patch.setattr(RolloutCollector, "next_batch", stopping_with_a_full_buffer)
        assert "The test stops here." in rlx(*three_turns, "algorithm=async_grpo", *sizes, status=1)
    monkeypatch.setattr(PolicyClient, "accumulate", noting)
    rlx(*three_turns, "algorithm=async_grpo", *sizes)
    assert routes(buffered) & routes(trained)
    assert max(row.get("train/staleness_max", 0) for row in metrics("run")) == 1
    assert_replayed()


@pytest.mark.system
def test_a_resume_is_bit_for_bit(rlx, replaying, apart):
    arguments = [*replaying, "algorithm.minibatches=2", "algorithm.kl_coef=0.05"]
    rlx(*arguments, "run.dir=unbroken")
    rlx(*arguments, "run.steps=1")
    rlx(*arguments)
    assert_same_run("run", "unbroken")
    assert_replayed()


@pytest.mark.parametrize(
    "options",
    [
        system(["algorithm=ppo", "algorithm.critic_warmup_steps=0", "algorithm.kl_coef=0.1"], id="ppo"),
        matrix(["algorithm=distill", "algorithm.teacher=${model.name}", "algorithm.top_k=4"], id="distill"),
        matrix(["model.lora.rank=2", "model.lora.targets=[q_proj]", "algorithm.kl_coef=0.1"], id="lora"),
        matrix(["generation.top_p=0.8", "algorithm.seq_logprob_error_threshold=2"], id="top-p"),
        matrix(["algorithm.passes=2", "policy.micro_batch_tokens=16", "cluster.weight_sync=files"], id="passes"),
    ],
)
def test_only_the_policy_is_sent_routes_and_validation_asks_for_none(rlx, replaying, apart, monkeypatch, options):
    run, generate, sent, asked = PolicyClient._run, TorchEngine.generate, set(), set()

    def noting_batches(self, batch, loss):
        sequences = [sequence for sample in batch.samples for sequence in sample.sequences]
        sent.update((self.micro_batch_size.role, sequence.routed_experts is not None) for sequence in sequences)
        return run(self, batch, loss)

    async def noting_requests(self, request):
        asked.add((request.sampling.temperature, request.sampling.return_routes))
        return await generate(self, request)

    monkeypatch.setattr(PolicyClient, "_run", noting_batches)
    monkeypatch.setattr(TorchEngine, "generate", noting_requests)
    rlx(*replaying, *options, "run.steps=2", "data.validation=val.jsonl")
    assert {role for role, has_routes in sent if has_routes} == {"policy"}
    assert asked == {(1.0, True), (0.0, False)}
    assert max(row.get("train/logprob_error", 0) for row in metrics("run")) < 1e-4


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("engine", "options"),
    [
        matrix("vllm", ["algorithm=async_grpo"]),
        matrix("vllm", ["generation.top_p=0.8", "policy.workers=2"]),
        matrix("sglang", ["algorithm=async_grpo", "generation.top_p=0.8"]),
    ],
)
def test_a_real_engine_supplies_the_routes(rlx, three_turns, tiny, engine, options):
    """In float32 both sides choose alike, so a route at the wrong token or layer would show."""
    model = tiny("qwen3_moe", **SIZES, moe_intermediate_size=32)
    settings = [f"model.name={model}", "data.validation=val.jsonl", "run.steps=4"]
    rlx(*three_turns, f"generation={engine}", "generation.replicas=1", *options, *settings)
    mismatches = [row["train/router_mismatch"] for row in metrics("run") if "train/router_mismatch" in row]
    print(engine, options, mismatches, [row.get("train/logprob_error") for row in metrics("run")])
    assert mismatches[0] < 0.002
    assert_agrees_after_real_updates(model)


@pytest.mark.system
def test_the_dry_run_refuses_what_has_no_routes(rlx, replaying, tiny):
    def refusal(*arguments):
        return rlx(*replaying, *arguments, "dry_run=true", status=2)

    assert "has no router" in refusal(f"model.name={tiny()}")
    assert "cannot get them from generation=trtllm" in refusal("generation=trtllm")
    assert "prefix cache" in refusal("generation=vllm", "generation.engine_args.vllm.enable_prefix_caching=false")
    assert "a masked model routes" in refusal(f"model.name={save_masked(Path('bert'), 'bert')}", "algorithm=just_grpo")
    others = [argument for argument in replaying if not argument.startswith(("algorithm", "env"))]
    assert "that were not sampled" in rlx(*others, "algorithm=sft", "dry_run=true", status=2)
    evaluation = [argument for argument in replaying if not argument.startswith("algorithm")]
    assert "has no effect without training or a" in rlx(*evaluation, "algorithm=eval", "dry_run=true")


@pytest.mark.matrix
def test_an_engine_that_reports_none_is_refused(rlx, replaying, monkeypatch):
    real = TorchEngine.generate

    async def generate(self, request):
        return replace(await real(self, request), routed_experts=None)

    monkeypatch.setattr(TorchEngine, "generate", generate)
    assert "engine 0 did not report them" in rlx(*replaying, status=2)


def test_a_version_that_cannot_skip_routes_is_refused(monkeypatch, tmp_path):
    (package := tmp_path / "vllm/engine").mkdir(parents=True)
    (package / "arg_utils.py").write_text("def AsyncEngineArgs(enable_return_routed_experts): ...")
    (package.parent / "sampling_params.py").write_text("def SamplingParams(max_tokens): ...")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    [problem] = check_route_options(VllmConfig(python=sys.executable)).problems
    assert "needs the option routed_experts_prompt_start, which the installed vllm lacks" in problem


@pytest.mark.matrix
@pytest.mark.parametrize("schema", [VllmConfig, SglangConfig])
def test_the_real_engines_have_the_options(schema):
    assert check_route_options(schema()) == EngineOptions()
