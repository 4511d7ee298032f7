import sys
from pathlib import Path

import pytest
import yaml

from rlx.config.schema import flatten
from rlx.convert.__main__ import main
from tests.support.runs import metrics, write_jsonl

BASE = """
grpo: {num_prompts_per_step: 4, num_generations_per_prompt: 4, max_num_steps: 50, max_num_epochs: 2, seed: 7,
       use_leave_one_out_baseline: false, val_period: 5,
       adv_estimator: {name: grpo, use_leave_one_out_baseline: "${grpo.use_leave_one_out_baseline}"},
       reward_shaping: {enabled: false, overlong_buffer_length: 8, max_response_length: 32},
       async_grpo: {enabled: false, max_trajectory_age_steps: 2}}
loss_fn: {reference_policy_kl_penalty: 0, ratio_clip_max: 0.28}
checkpointing: {checkpoint_dir: results/trial, keep_top_k: 2, checkpoint_must_save_by: "01:03:45:00"}
policy:
  model_name: org/model
  tokenizer: {name: "${policy.model_name}"}
  max_total_sequence_length: 64
  train_global_batch_size: 8
  max_grad_norm: 1.0
  sequence_packing: {enabled: true, train_mb_tokens: "${mul:${policy.max_total_sequence_length}, 4}"}
  dtensor_cfg: {enabled: true, tensor_parallel_size: 1}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 3e-4, weight_decay: 0}}
  scheduler: [{name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, total_iters: 3}}, {milestones: [3]}]
  megatron_cfg: {enabled: false, tensor_model_parallel_size: 2, optimizer: {lr: 1e-5, weight_decay: 0, clip_grad: 0.5}}
  generation:
    backend: vllm
    max_new_tokens: 32
    colocated: {enabled: true, resources: {num_nodes: 1}}
    vllm_cfg: {tensor_parallel_size: 1, gpu_memory_utilization: 0.6}
    sglang_cfg: {tp_size: 4}
data:
  train: {dataset_name: ResponseDataset, data_path: sums.jsonl, input_key: q, output_key: a}
  default: {prompt_file: prompts/sum.txt, env_name: math}
env: {math: {num_workers: 8}}
cluster: {gpus_per_node: 8, num_nodes: 1}
"""


@pytest.fixture
def convert(monkeypatch, capsys):
    for path, text in {"nemo/configs/base.yaml": BASE, "nemo/prompts/sum.txt": "{} box{{}}"}.items():
        Path(path).parent.mkdir(parents=True)
        Path(path).write_text(text)
    write_jsonl("sums.jsonl", [{"q": f"{n}+1", "a": n + 1} for n in range(9)])

    def run(*overrides, child="", status=0):
        Path("nemo/configs/child.yaml").write_text(f"defaults: base.yaml\n{child}")
        monkeypatch.setattr(sys, "argv", ["convert", "nemo/configs/child.yaml", *overrides])
        capsys.readouterr()
        try:
            main()
            found = 0
        except SystemExit as exit:
            found = exit.code
        run.text, errors = capsys.readouterr()
        assert found == status, errors
        return errors if status else flatten(yaml.safe_load(run.text))

    return run


def test_norms_decay_where_they_do_in_nemo_rl(convert):
    decays = ["policy.optimizer.kwargs.weight_decay=0.1", "policy.megatron_cfg.optimizer.weight_decay=0.1"]
    assert convert(*decays)["optim.decay_norms"] is True
    megatron = convert(*decays, "policy.megatron_cfg.enabled=true", "policy.dtensor_cfg.enabled=false")
    assert (megatron["optim.weight_decay"], megatron.get("optim.decay_norms")) == (0.1, None)


def test_the_recipe_holds_what_differs_and_trains(convert, rlx, tiny):
    assert convert() == {
        "defaults": [{"override /generation": "vllm"}],
        "model.name": "org/model",
        "model.max_seq_len": 64,
        "generation.max_new_tokens": 32,
        "data.train": "sums.jsonl",
        "data.prompt_key": "q",
        "data.answer_key": "a",
        "data.prompt_template": "{prompt} box{}",
        "algorithm.prompts_per_step": 4,
        "algorithm.group_size": 4,
        "algorithm.minibatches": 2,
        "algorithm.clip_high": 0.28,
        "policy.micro_batch_tokens": 256,
        "optim.lr": 3e-4,
        "optim.warmup_steps": 3,
        "run.steps": 50,
        "run.epochs": 2,
        "run.seed": 7,
        "run.dir": "runs/trial",
        "cluster.time": "27:45:00",
        "cluster.gpus_per_node": 8,
    }
    Path("recipes").mkdir()
    Path("recipes/moved.yaml").write_text(convert.text)
    rlx("+recipe=moved", f"model.name={tiny()}", "generation=torch", "cluster.gpus_per_node=0", "env.workers=1")
    assert len(metrics("runs/trial")) == 5  # two epochs of nine rows, in steps of four


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "policy.dtensor_cfg.enabled=false policy.megatron_cfg.enabled=true policy.optimizer=None",
            {"optim.lr": 1e-5, "optim.max_grad_norm": 0.5, "policy.tensor_parallel": 2, "optim.warmup_steps": None},
        ),
        ("policy.generation.backend=sglang", {"generation.tensor_parallel": 4}),
        (
            "cluster.num_nodes=2 policy.generation.vllm_cfg.tensor_parallel_size=16",
            {"generation.tensor_parallel": 16, "cluster.nodes": 2},
        ),
        ("grpo.use_leave_one_out_baseline=true", {"algorithm.baseline": "leave_one_out"}),
        (
            "~grpo.adv_estimator +grpo.normalize_rewards=false",
            {"algorithm.baseline": None, "algorithm.advantage_normalization": "none"},
        ),
        ("+grpo.normalize_rewards=false", {"algorithm.advantage_normalization": None}),  # the block alone is read
        (
            "+loss_fn.use_importance_sampling_correction=true +loss_fn.truncated_importance_sampling_ratio=3",
            {"algorithm.importance_correction": "tis", "algorithm.importance_max": 3},
        ),
        (
            "+grpo.reward_scaling={enabled:true,target_min:-1}",
            {"algorithm.reward_source_range": [0, 1], "algorithm.reward_target_range": [-1, 1]},
        ),
        (
            "+policy.generation.vllm_cfg.precision=fp8",
            {"generation.engine_args.vllm.quantization": "fp8", "algorithm.importance_correction": "none"},
        ),
        ("grpo.adv_estimator.name=gdpo", {"algorithm.combine_rewards": "gdpo", "rewards.components.weight": 1}),
        (
            "+grpo.advantage_clip_low=0 +grpo.advantage_clip_high=5 +grpo.seq_logprob_error_threshold=2",
            {
                "algorithm.advantage_clip_low": 0,
                "algorithm.advantage_clip_high": 5,
                "algorithm.seq_logprob_error_threshold": 2,
            },
        ),
        (
            "policy.optimizer.name=torch.optim.SGD +policy.optimizer.kwargs={momentum:0.9,fused:false,eps:null}",
            {"optim._target_": "torch.optim.SGD", "optim.momentum": 0.9, "optim.lr": 3e-4, "optim.fused": None},
        ),
        (  # these are AdamW's defaults, and need not be another optimizer's
            "policy.optimizer.name=my.Lion +policy.optimizer.kwargs.betas=[0.9,0.999]",
            {"optim.beta1": 0.9, "optim.beta2": 0.999, "optim.eps": None},
        ),
        (
            "+policy.generation.top_p=0.9 +policy.generation.top_k=50",
            {"generation.top_p": 0.9, "generation.top_k": 50},
        ),
        ("grpo.max_num_steps=100", {"run.steps": 100, "run.epochs": 2}),
        ("grpo.max_num_steps=1000000 +data.train.repeat=3", {"run.steps": None, "run.epochs": 6}),
        (
            "+grpo.stop_at_validation_metric=accuracy +grpo.stop_at_validation_threshold=0.7 "
            "+data.train.split_validation_size=0.3",
            {"run.stop_at": 0.7},
        ),
        (
            "+logger={mlflow_enabled:true,mlflow:{experiment_name:sums,run_name:first}}",
            {"logger.mlflow.experiment": "sums", "run.name": "first"},
        ),
        ("policy.model_name=null", {"model.name": "???"}),
        ("grpo.reward_shaping.enabled=true", {"algorithm.overlong_fraction": 0.25}),
        (
            "+loss_fn.sequence_level_importance_ratios=true",
            {"algorithm.loss": "gspo", "algorithm.loss_normalization": "sequence"},
        ),
        ("policy.max_total_sequence_length=32", {"generation.max_new_tokens": 31, "policy.micro_batch_tokens": 128}),
        ("policy.model_name='${oc.env:MODELS}/m'", {"model.name": "${oc.env:MODELS}/m"}),
        (
            "grpo.async_grpo.enabled=true policy.generation.colocated.enabled=false cluster.num_nodes=4 "
            "++loss_fn.use_importance_sampling_correction=true +loss_fn.truncated_importance_sampling_type=icepop",
            {"algorithm.max_staleness": 2, "generation.replicas": 8, "algorithm.importance_correction": "icepop"},
        ),
    ],
)
def test_values_come_from_what_is_enabled(convert, overrides, expected):
    recipe = convert(*overrides.split())
    assert {key: recipe.get(key) for key in expected} == expected


def test_the_older_dialect_and_gyms_section(convert):
    child = """
data: {_override_: true, train_jsonl_fpath: "???", validation_jsonl_fpath: val.jsonl}
checkpointing: {metric_name: val_reward}
env:
  should_use_nemo_gym: true
  nemo_gym:
    config_paths: [responses_api_models/vllm_model/configs/vllm_model_for_training.yaml, judge.yaml]
    port_range_low: 5000
    judge: {resources_servers: {judge: {limit: "${policy.max_total_sequence_length}"}}}
"""
    assert convert(child=child)["data.train"] == "???"
    recipe = convert("data.train_jsonl_fpath=train.jsonl", child=child)
    assert {key: value for key, value in recipe.items() if key.startswith(("env", "data"))} == {
        "data.train": "train.jsonl",
        "data.validation": "val.jsonl",
        "env.configs": ["judge.yaml"],
        "env.overrides.judge.resources_servers.judge.limit": 64,
    }


def test_the_keys_of_an_older_configs_data_set(convert):
    child = """
data: {_override_: true, dataset_name: ResponseDataset, train_data_path: sums.jsonl, input_key: q, output_key: a,
       prompt_file: prompts/sum.txt}
"""
    recipe = convert(child=child)
    assert [recipe[f"data.{key}"] for key in ("prompt_key", "answer_key", "prompt_template")] == [
        "q",
        "a",
        "{prompt} box{}",
    ]


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("deep: " + "[" * 3000 + "]" * 3000, "more than 32 levels"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25)), "10,000 values"),
        ("a0: xx\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(25)), "10,000 values"),
        ("text: ${mul:word, 100000000000}", "mul takes two numbers"),
    ],
    ids=["deep", "aliases", "interpolations", "a repeated text"],
)
def test_a_config_past_a_limit_is_refused(convert, child, message):
    assert message in convert(child=child, status=2)


def test_what_a_run_would_refuse_of_gym_is_named_in_the_recipe(convert):
    child = """
data: {_override_: true, train_jsonl_fpath: train.jsonl}
env:
  should_use_nemo_gym: true
  nemo_gym:
    config_paths: [responses_api_agents/osworld_agent/configs/own.yaml]
    rubric: {resources_servers: {rubric: {judge_model_server: {type: responses_api_models, name: policy_model}}}}
    genrm: {resources_servers: {genrm_compare: {num_rollouts_per_prompt: 99}}}
    big: {responses_api_models: {local_vllm_model: {model: big}}}
"""
    convert(child=child)
    for words in (
        "(osworld_agent) cannot be",
        "policy as its judge_model_server",
        "compares 99",
        "big would start vLLM",
    ):
        assert words in " ".join(convert.text.replace("#", "").split())


def test_nothing_that_changes_training_is_dropped_silently(convert):
    convert(
        "+grpo.invalid_tool_call_advantage=0",
        "+grpo.new_trick=3",
        "+policy.generation.top_p=0.9",
        "policy.generation.backend=trtllm",
        "+grpo.stop_at_validation_metric=pass_k",
        "+grpo.overlong_filtering=true",
    )
    notes = [
        "invalid_tool_call_advantage=0: write such",
        "new_trick=3: rlx has no such",
        "top_p=0.9",
        "stop_at_validation_metric=pass_k",
        "group's baseline too",
    ]
    assert all(note in convert.text for note in notes)
    assert "num_workers" not in convert.text
    convert("--all")
    assert "num_workers" in convert.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+policy.is_vlm=true", "text only"),
        ("data.default.env_name=chess", "The environment chess"),
        ("data.train.dataset_name=Secret", "The data set Secret"),
        ("data.default.prompt_file=gone.txt", "The file gone.txt"),
        ("policy.megatron_cfg.enabled=true", "exactly one of"),
        ("policy.dtensor_cfg.tensor_parallel_size=16", "needs changes before it runs"),
        ("grpo.sead=1", "has no grpo.sead"),
        ("grpo.seed=${nowhere}", "grpo.seed cannot be resolved"),
        ("grpo.num_prompts_per_step=many", "not of the kind"),
        ("~grpo", "no grpo section"),
        ("grpo", "cannot be read"),
    ],
)
def test_what_cannot_be_converted_is_named(convert, override, message):
    assert message in convert(override, status=2)


ROUTERS = """
policy:
  router_replay: {enabled: false}
  dtensor_cfg: {enabled: false}
  megatron_cfg: {enabled: true, freeze_moe_router: true, moe_router_dtype: fp32, moe_router_bias_update_rate: 1e-3,
                 moe_router_load_balancing_type: seq_aux_loss, moe_aux_loss_coeff: 0.01, expert_model_parallel_size: 1,
                 moe_router_enable_expert_bias: true}
"""


def policy_keys(recipe):
    keys = {key.removeprefix("policy."): value for key, value in recipe.items() if key.startswith("policy.")}
    return {key: value for key, value in keys.items() if key != "micro_batch_tokens"}


def test_routers_replay_and_uneven_stages_carry_over(convert):
    megatron = ["expert_model_parallel_size=2", "freeze_moe_router=false"]
    megatron += ["pipeline_model_parallel_size=2", "num_layers_in_last_pipeline_stage=13"]
    overrides = [f"++policy.megatron_cfg.{setting}" for setting in megatron]
    recipe = convert(
        "policy.model_name=zai-org/GLM-4.5", "policy.router_replay.enabled=true", *overrides, child=ROUTERS
    )
    layout = {"tensor_parallel": 2, "pipeline_parallel": 2, "expert_parallel": 2, "last_stage_layers": 13}
    routers = {"freeze_router": False, "router_replay": True, "router_bias_rate": 1e-3, "router_balance_coef": 0.01}
    assert policy_keys(recipe) == layout | routers


@pytest.mark.parametrize(
    ("name", "expected", "note"),
    [
        ("Qwen/Qwen3-8B", {"tensor_parallel": 2}, "taken to have no experts"),
        ("Qwen/Qwen3-30B-A3B", {"tensor_parallel": 2, "router_balance_coef": 0.01}, "taken to have no bias"),
        (
            "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
            {"router_balance_coef": 0.01, "router_bias_rate": 1e-3},
            "Nemotron-H under policy=fsdp",
        ),
    ],
)
def test_keys_that_a_base_config_sets_for_all_models_go_to_those_that_they_act_on(convert, name, expected, note):
    assert policy_keys(convert(f"policy.model_name={name}", child=ROUTERS)) == expected
    assert note in " ".join(convert.text.replace("#", "").split())


def test_automodels_expert_parallelism_carries_over_with_a_router_that_trains(convert, tiny):
    recipe = convert(f"policy.model_name={tiny('qwen3_moe')}", "+policy.dtensor_cfg.expert_parallel_size=4")
    assert policy_keys(recipe) == {"expert_parallel": 4, "freeze_router": False}
