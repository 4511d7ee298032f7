"""The dry run's estimate of memory. tests/rehearsal holds its activations to a traced training pass."""

import json
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers

from rlx.config.memory.choices import GIB, EngineMemory, choose_micro_batch, engine_share, must_offload
from rlx.config.memory.lookup import find_model
from rlx.config.memory.shape import ModelShape
from rlx.config.memory.training import RankMemory
from rlx.config.policies import MegatronConfig, PolicyConfig
from rlx.config.sections import ModelConfig
from tests.support.published import CONFIGS, PARAMETERS

EIGHT_B = ModelShape.of(CONFIGS["Qwen/Qwen3-8B"])
NODE = ("cluster.gpus_per_node=8", "cluster.gpu_memory_gb=80")
LONG_CONTEXT = "model.config_overrides.max_position_embeddings=1048576"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """A Hugging Face cache that holds the config.json of each published model, and no weights."""
    for name, config in CONFIGS.items():
        repo, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
        for path, text in {"refs/main": commit, f"snapshots/{commit}/config.json": json.dumps(config)}.items():
            (repo / path).parent.mkdir(parents=True)
            (repo / path).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def dry(rlx, hub_cache):
    def run(*arguments, status=0):
        return rlx("+recipe=grpo_math", "model.name=Qwen/Qwen3-8B", "dry_run=true", *arguments, status=status)

    return run


def figure(pattern, output):
    return float(re.search(pattern.replace("#", r"([\d.,]+)"), output)[1].replace(",", ""))


def test_the_estimate_says_what_it_assumes_of_another_optimizer(dry):
    output = dry(*NODE, "optim._target_=torch.optim.SGD", "optim.momentum=0.9")
    assert "4 bytes of state for each trained weight under torch.optim.SGD" in output
    assert figure("optimizer #", output) == figure("weights #", output)


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_parameters_of_published_models(name):
    assert ModelShape.of(CONFIGS[name]).parameters / 1e9 == pytest.approx(PARAMETERS[name], rel=0.005)


EXACT = ("gpt2", "qwen2_moe", "gpt_oss", "deepseek_v3")
APPROXIMATE = ("gemma3", "qwen3_next", "nemotron_h", "mamba2")


@pytest.mark.parametrize("family", EXACT + APPROXIMATE)
def test_the_parameters_of_each_kind_of_family_are_those_that_transformers_builds(family):
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert ModelShape.of(config.to_dict()).parameters == pytest.approx(built, rel=0.01 if family in EXACT else 0.1)


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
def test_a_critic_has_the_parameters_of_transformers_classifier(tiny, family):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(family), num_labels=1)
    classifier.save_pretrained("classifier")
    for name in (tiny(family), "classifier"):
        shape = find_model(ModelConfig(name)).shape.with_scalar_head()
        assert shape.parameters == pytest.approx(classifier.num_parameters(), abs=classifier.score.weight.numel())


def test_the_cache_is_what_transformers_keeps(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3"), dtype=torch.bfloat16)
    layers = model(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values.layers
    kept = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert EngineMemory(ModelShape.of(model.config.to_dict())).cache(5) == kept


def test_a_folder_and_a_checkpoint_are_counted_by_their_files(tiny):
    Path("run/checkpoints/step_1").mkdir(parents=True)
    Path("run/checkpoints/step_1/state.json").touch()
    Path("run/config.yaml").write_text(f"model: {{name: {tiny('gpt2')}}}")
    built = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2")).num_parameters()
    for name in (str(tiny("gpt2")), "run/checkpoints/step_1"):
        found = find_model(ModelConfig(name))
        assert (found.shape.parameters, found.is_rough) == (built, False)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("a/SmolLM2-135M-Instruct", 0.135), ("a/Qwen2.5-1.5B", 1.5), ("a/Mixtral-8x7B-v0.1", 46.7), ("a/Q3-30B-A3B", 30)],
)
def test_without_a_config_the_name_gives_a_rough_size(name, billions):
    found = find_model(ModelConfig(name))
    assert found.is_rough
    assert found.shape.parameters / 1e9 == pytest.approx(billions, rel=0.02)


@pytest.mark.parametrize(
    ("policy", "ranks", "options", "bytes_per_parameter"),
    [
        (PolicyConfig(), 1, {}, 16),
        (PolicyConfig(), 8, {}, 2),
        (PolicyConfig(shard_size=4, tensor_parallel=2), 64, {}, 2),
        (PolicyConfig(), 8, {"trained": False}, 0.5),
        (PolicyConfig(), 1, {"lora_rank": 16}, 4 + 16 * 43.6e6 / 8.19e9),  # peft counts 43.6M in these adapters
        (PolicyConfig(cpu_offload=True), 8, {}, 0),
        (MegatronConfig(tensor_parallel=2, pipeline_parallel=2), 16, {}, 6 / 4 + 12 / 16),
    ],
)
def test_the_state_on_a_rank(policy, ranks, options, bytes_per_parameter):
    state = RankMemory(EIGHT_B, policy, ranks, **options).state
    assert state / EIGHT_B.parameters == pytest.approx(bytes_per_parameter, rel=0.002)


def test_recomputation_is_chosen_only_where_the_longest_sample_needs_it():
    memory, free = RankMemory(EIGHT_B, PolicyConfig(), 8), 60 * GIB
    short, long = (choose_micro_batch(memory, free, longest) for longest in (2048, 32768))
    assert (short.recompute, long.recompute) == (False, True)
    for batch, longest in ((short, 2048), (long, 32768)):
        assert max(batch.tokens, longest) <= batch.limit
        assert 0.8 * free < memory.working(batch.limit, batch.recompute) < free
    kept = choose_micro_batch(memory, free, 32768, recompute=False, tokens=100_000)
    assert (kept.tokens, kept.limit, kept.recompute) == (100_000, short.limit, False)
    assert choose_micro_batch(memory, GIB, 2048).limit == 0


def test_a_trainer_leaves_the_gpu_only_if_the_engine_needs_the_room():
    engine, total = EngineMemory(EIGHT_B), 80 * GIB
    assert not must_offload(engine, total, resting=12 * GIB, tokens=10**7)
    assert not must_offload(engine, total, resting=45 * GIB, tokens=10**4)
    assert must_offload(engine, total, resting=45 * GIB, tokens=10**6)
    assert must_offload(engine, total, resting=60 * GIB, tokens=1)
    assert engine.weights < engine_share(total, 45 * GIB) * total < total - 45 * GIB


@pytest.mark.parametrize(
    ("recipe", "gpus"),
    [(name, 1) for name in ("grpo_math", "grpo_sudoku", "grpo_swe", "eval_aime")]
    + [(name, 8) for name in ("sudoku_llada", "grpo_gym_8b", "grpo_swe_30b", "grpo_qwen3_5", "grpo_nemotron_nano")],
)
def test_every_gpu_recipe_fits_80_gb(rlx, hub_cache, recipe, gpus):
    node = (f"cluster.gpus_per_node={gpus}", "cluster.gpu_memory_gb=80")
    output = rlx(f"+recipe={recipe}", "dry_run=true", *node, *(["env.puzzles=20"] if "sudoku" in recipe else []))
    assert "by its config.json" in output
    assert recipe == "eval_aime" or figure("training  # GiB", output) < 79.2
    assert figure("holds # of those", output) >= 4


def test_the_estimate_grows_with_the_longest_sample_until_the_run_is_refused(dry):
    node = (*NODE, LONG_CONTEXT)
    short, long = (dry(*node, f"model.max_seq_len={tokens}") for tokens in (18000, 65536))
    assert figure("activations #", long) > 2 * figure("activations #", short)
    assert figure("# GiB of cache", long) == pytest.approx(65536 * 36 * 2 * 8 * 128 * 2 / GIB, abs=0.01)
    refusal = dry(*node, "model.max_seq_len=262144", status=2)
    assert "a lower model.max_seq_len; a larger policy.context_parallel" in refusal
    assert "training  " in dry(*node, "model.max_seq_len=262144", "policy.context_parallel=4")


def test_recomputation_is_named_first_where_the_user_turned_it_off(dry):
    assert "with recomputation" in dry(*NODE, "model.max_seq_len=32768")
    refusal = dry(*NODE, "model.max_seq_len=32768", "policy.activation_checkpointing=false", status=2)
    assert "What would help: policy.activation_checkpointing=true" in refusal


def test_a_micro_batch_that_is_too_large_is_pointed_out_and_not_refused(dry):
    assert "the run will go on with fewer" in dry(*NODE, "policy.micro_batch_tokens=1000000")


def test_a_huge_context_limit_alone_refuses_nothing(dry):
    output = dry(*NODE, LONG_CONTEXT, "generation=vllm")
    assert "samples of up to 1,536 tokens (assumed)" in output
    assert "but not the model's 1,048,576 tokens" in output


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-72B", "uncached/Qwen2.5-72B"])
def test_a_model_that_is_too_large_for_its_engine_is_refused(dry, name):
    large = (f"model.name={name}", "generation=vllm", "cluster=slurm", "cluster.nodes=8", *NODE)
    refusal = dry(*large, status=2)
    assert "Sampling does not fit" in refusal
    assert "a larger generation.tensor_parallel" in refusal
    assert "Training" not in refusal
    assert figure("sampling  weights #", dry(*large, "generation.tensor_parallel=4")) == pytest.approx(33.7, abs=0.3)


@pytest.mark.parametrize("remedy", ["model.lora.rank=16", "policy.cpu_offload=true", "cluster.gpus_per_node=4"])
def test_each_remedy_that_a_refusal_names_helps(dry, remedy):
    alone = ("cluster.gpus_per_node=1", "cluster.gpu_memory_gb=80")
    assert remedy.partition("=")[0] in dry(*alone, status=2)
    assert figure("training  # GiB", dry(*alone, remedy)) < 79.2


def test_a_real_run_is_refused_too(rlx, hub_cache):
    assert "Training does not fit" in rlx(
        "+recipe=grpo_math", "cluster.gpus_per_node=1", "cluster.gpu_memory_gb=16", status=2
    )
    assert not Path("runs").exists()


def test_what_rests_on_an_assumption_is_shown_and_not_refused(dry):
    for known, unknown in (("gpus_per_node=1", "gpu_memory_gb"), ("gpu_memory_gb=80", "gpus_per_node")):
        output = dry(f"cluster.{known}")
        assert "Training does not fit" in output
        assert f"whether the run fits its GPUs: set cluster.{unknown}" in output
    assert "its name tells no size" in dry(*NODE, "model.name=org/model")


def test_the_models_beside_the_policy_are_counted(dry):
    weights = 4 * 8.19e9 / 8 / GIB
    critic = 16 * (8.19e9 - 151936 * 4096) / 8 / GIB  # it has no head over the vocabulary, and never LoRA
    for arguments, others in (
        (["algorithm.kl_coef=0.1"], weights),
        (["algorithm=ppo"], critic),
        (["algorithm=ppo", "model.lora.rank=16"], critic),
        (["algorithm=distill", "algorithm.teacher=Qwen/Qwen2.5-72B"], weights * 72.7 / 8.19),
        (["rewards.a.model=Qwen/Qwen3-0.6B"], weights * 0.596 / 8.19),
    ):
        assert figure("other models #", dry(*NODE, *arguments)) == pytest.approx(others, abs=0.1)
    assert "the memory of org/model, whose size is unknown" in dry(*NODE, "rewards.a.model=org/model")


def test_host_memory_counts_checkpoints_the_export_and_a_trainer_that_makes_room(dry):
    assert figure("host      #", dry(*NODE)) == pytest.approx((12 + 4) * 8.19e9 / GIB, abs=0.1)
    output = dry("cluster.gpus_per_node=2", "cluster.gpu_memory_gb=80", "generation=vllm")
    assert "move to host memory" in output
    assert figure("host      #", output) == pytest.approx((12 + 4 + 12) * 8.19e9 / GIB, abs=0.1)


def test_a_reward_model_stays_on_the_gpu_while_the_trainer_makes_room(dry):
    pair = ("cluster.gpus_per_node=2", "cluster.gpu_memory_gb=80", "generation=vllm")
    without, beside = dry(*pair), dry(*pair, "rewards.a.model=Qwen/Qwen2.5-1.5B-Instruct")
    assert figure("host      #", beside) == figure("host      #", without)
    lost = figure("#% of the GPU", without) - figure("#% of the GPU", beside)
    assert lost == pytest.approx(100 * 4 * 1.54e9 / 2 / (79.2 * GIB), abs=1)


def test_an_engine_that_samples_during_training_shares_the_gpu_with_it(dry):
    together = ("algorithm=async_grpo", "generation=vllm", "cluster.colocate=true", "cluster.gpu_memory_gb=80")
    output = dry(*together, "cluster.gpus_per_node=8")
    assert 20 < figure(r"\+ engine #", output) < figure("training  # GiB", output) < 79.2
    assert "cluster.colocate=false" in dry(*together, "cluster.gpus_per_node=2", status=2)


def test_the_estimate_imports_no_torch(hub_cache):
    command = [sys.executable, "-X", "importtime", "-m", "rlx", "+recipe=grpo_math", "dry_run=true", *NODE]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "by its config.json" in result.stdout
    assert not {"torch", "transformers"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(("name", "billions"), [("org/internlm2-chat-1_8b", 1.8), ("org/llama_3_70b", 70)])
def test_an_underscore_in_a_name_may_be_a_decimal_point(name, billions):
    assert find_model(ModelConfig(name)).shape.parameters == pytest.approx(billions * 1e9, rel=0.05)


def test_a_refusal_says_when_the_size_is_a_guess(dry):
    assert "guessed from its name" in dry("model.name=org/unknown-400B", *NODE, status=2)


def test_where_nothing_fits_by_the_estimate_a_run_still_tries_a_useful_micro_batch():
    choice = choose_micro_batch(RankMemory(EIGHT_B, PolicyConfig(), ranks=1), GIB, longest=1000)
    assert (choice.tokens, choice.limit, choice.recompute) == (2048, 0, True)


@pytest.mark.parametrize("family", ["ernie4_5_moe", "doge"])
def test_families_with_other_names_for_their_experts_are_counted(family):
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert ModelShape.of(config.to_dict()).parameters == pytest.approx(parameters, rel=0.15)


def test_a_hybrids_cache_holds_its_recurrent_states():
    engine = EngineMemory(ModelShape.of(CONFIGS["Qwen/Qwen3.5-35B-A3B"]))
    assert engine.cache(1000) == 1000 * 10 * 2 * 2 * 256 * 2 + 30 * 32 * 128 * 128 * 4


@pytest.fixture
def deepseek(dry):
    transformers.DeepseekV3Config().save_pretrained("deepseek")
    cluster = ("cluster.nodes=64", "cluster.gpus_per_node=8", "policy.expert_parallel=32", "model.max_seq_len=4096")
    engines = ("generation=vllm", "generation.tensor_parallel=8", "generation.engine_args.vllm.quantization=fp8")
    return lambda *arguments, **options: dry(
        "model.name=deepseek", "cluster=slurm", *cluster, *engines, *arguments, **options
    )


@pytest.mark.matrix
def test_the_peaks_outside_a_step_follow_from_the_tensors_that_transformers_builds():
    config = transformers.DeepseekV3Config()
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    shape, largest = ModelShape.of(config.to_dict()), max(tensor.numel() for tensor in built.parameters())
    layer = sum(tensor.numel() for tensor in built.model.layers[-1].parameters())
    fsdp, megatron = (RankMemory(shape, kind(expert_parallel=32), 256) for kind in (PolicyConfig, MegatronConfig))
    held = built.num_parameters() / 256 + 2 * built.lm_head.weight.numel() + 2 * layer
    assert fsdp.loading == pytest.approx(4 * held, rel=0.01)
    assert (fsdp.syncing, fsdp.exporting) == (2.5 * 2 * largest, 2.5 * 4 * largest)
    assert (megatron.loading, megatron.syncing, megatron.exporting) == (megatron.weights, fsdp.syncing, 0)


@pytest.mark.matrix
def test_a_mixture_whose_layers_cannot_be_gathered_is_refused(deepseek):
    refusal = deepseek("cluster.gpu_memory_gb=80", status=2)
    assert "does not fit during loading" in refusal
    assert "policy=megatron" in refusal
    plan = deepseek("cluster.gpu_memory_gb=80", "policy=megatron", "policy.pipeline_parallel=8")
    assert figure("# GiB during loading", plan) < 20


@pytest.mark.matrix
def test_a_weight_sync_that_cannot_fit_is_refused(dry):
    transformers.DeepseekV3Config(num_hidden_layers=4).save_pretrained("short")
    run = (
        "model.name=short",
        "policy=megatron",
        "policy.expert_parallel=32",
        "model.max_seq_len=1024",
        "cluster=slurm",
    )
    run += ("generation=vllm", "generation.tensor_parallel=8", "cluster.nodes=4", "cluster.gpus_per_node=8")
    assert figure("# GiB during a weight sync", dry(*run, "cluster.gpu_memory_gb=80")) > 2.5 * 14
    assert "does not fit during a weight sync" in dry(*run, "cluster.gpu_memory_gb=40", status=2)


@pytest.mark.matrix
def test_more_ranks_than_experts_spare_no_memory_for_them_without_expert_parallelism():
    shape = ModelShape.of(transformers.MixtralConfig().to_dict())
    dense = shape.parameters - shape.expert_parameters
    plain, divided = (RankMemory(shape, PolicyConfig(expert_parallel=size), 16).weights for size in (1, 8))
    assert plain == pytest.approx(4 * (shape.expert_parameters / 8 + dense / 16))
    assert divided == pytest.approx(4 * shape.parameters / 16)


def test_the_estimate_counts_the_buckets_of_a_weight_sync(dry):
    run = (*NODE, "model.name=Qwen/Qwen3-30B-A3B", "cluster=slurm", "cluster.nodes=4", "generation=vllm")
    run += ("generation.tensor_parallel=4",)
    for colocated, buckets in ((True, 4), (False, 3)):
        plans = [dry(*run, f"cluster.colocate={colocated}", f"cluster.sync_bucket_mb={mb}") for mb in (4096, 5120)]
        less, more = (figure("# GiB during a weight sync", plan) for plan in plans)
        assert more - less == pytest.approx(buckets, abs=0.11)
    refusal = dry(*run, "cluster.colocate=false", "cluster.sync_bucket_mb=8192", status=2)
    assert "buckets do not fit beside an engine: a GPU needs 16.0 GiB" in refusal


def test_the_largest_tensor_of_the_checkpoint_must_fit_beside_a_separate_engine(dry):
    run = (*NODE, "cluster=slurm", "cluster.nodes=4", "cluster.colocate=false", "generation=vllm")
    run += ("generation.tensor_parallel=8", "policy=megatron", "policy.expert_parallel=8")

    def model(family):
        """Its one stack of first matrices has 2 x 128 x 4,096 x 6,144 values, which are 12 GiB."""
        sizes = {"hidden_size": 4096, "moe_intermediate_size": 6144, "num_hidden_layers": 1, "model_type": family}
        Path(family).mkdir()
        Path(family, "config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-30B-A3B-Instruct-2507"] | sizes))
        return f"model.name={Path(family).absolute()}"

    stacked, apart = model("qwen3_5_moe_text"), model("qwen3_moe")
    assert "largest tensor does not fit beside an engine: a GPU needs 12.0 GiB" in dry(*run, stacked, status=2)
    dry(*run, stacked, "generation.engine_args.vllm.gpu_memory_utilization=0.7")
    dry(*run, apart)


def test_the_default_buckets_fit_beside_an_engine_on_a_small_gpu(dry):
    run = ("model.name=Qwen/Qwen2.5-0.5B-Instruct", "cluster.gpus_per_node=4", "cluster.gpu_memory_gb=12")
    assert "do not fit" not in dry(*run, "cluster.colocate=false", "generation=vllm")


def test_the_estimate_counts_the_baselines_of_deltas(dry):
    run = (*NODE, "algorithm=async_grpo", "generation=vllm", "generation.tensor_parallel=2")
    dense, delta = (figure("host +# GiB", dry(*run, f"cluster.weight_sync={name}")) for name in ("auto", "delta"))
    copies = 1 + 2  # the first rank's, and one for each engine
    assert delta - dense == pytest.approx(copies * 2 * EIGHT_B.parameters / 2**30, abs=0.11)


def test_deltas_are_refused_for_engines_that_drop_their_weights(dry):
    assert "on separate GPUs" in dry(*NODE, "cluster.weight_sync=delta")
    for cause in ("cluster.colocate=true", "cluster.gpus_per_node=1"):
        assert "delta would send all weights at every step" in dry("cluster.weight_sync=delta", cause, status=2)


def test_deltas_are_refused_for_an_engine_that_spans_nodes(dry):
    run = (*NODE, "cluster=slurm", "cluster.nodes=4", "generation=vllm", "generation.tensor_parallel=16")
    assert "baseline in the memory of one node" in dry(*run, "cluster.weight_sync=delta", status=2)
