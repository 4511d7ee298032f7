"""Each private name of another library that rlx relies on has a test here, which fails by that name when it goes."""

import ast
import asyncio
import importlib.util
import inspect
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn
from omegaconf.basecontainer import BaseContainer
from transformers import initialization
from transformers.core_model_loading import revert_weight_conversion

import rlx
from rlx.models.precision import Float32Arithmetic
from rlx.models.tensor_index import read_metadata
from rlx.policy import rendezvous
from tests.support.models import load_plain
from tests.support.runs import ROOT

TESTED = set()


def relies_on(*names):
    TESTED.update(names)
    return lambda test: test


@relies_on("_instances", "_resolvers")
def test_hydra_and_omegaconf_keep_their_global_state_in_one_dict_each():
    assert ConfigStore.instance() is Singleton._instances[ConfigStore]
    assert "oc.env" in BaseContainer._resolvers


def test_torchelastic_use_agent_store_has_rank_0_join_a_store_that_is_already_open(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    store = rendezvous.open_store("127.0.0.1")
    joined, _, _ = next(torch.distributed.rendezvous(f"tcp://127.0.0.1:{store.port}", rank=0, world_size=1))
    joined.set("key", "value")
    assert store.check(["key"])


@relies_on("_set_running_loop", "_get_running_loop")
def test_asyncio_lets_a_loop_run_inside_one_that_is_hidden():
    async def outer():
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        assert asyncio._get_running_loop() is None
        result = asyncio.run(asyncio.sleep(0, "inner"))
        asyncio._set_running_loop(loop)
        return await asyncio.sleep(0, result)

    assert asyncio.run(outer()) == "inner"


@relies_on("_MEM_FORMAT_ENCODING", "_StorageInfo", "_get_layout")
def test_the_index_of_a_distributed_checkpoint_holds_only_the_records_that_rlx_allows():
    dcp.save({"part": {"weight": torch.ones(2, dtype=torch.bfloat16)}}, checkpoint_id="saved", no_dist=True)
    assert list(read_metadata(Path("saved")).state_dict_metadata) == ["part.weight"]


@relies_on("_attn_implementation")
def test_transformers_config_has_attn_implementation(tiny):
    assert load_plain(tiny()).config._attn_implementation == "eager"


@relies_on("_no_split_modules")
def test_transformers_models_have_no_split_modules(tiny):
    assert "LlamaDecoderLayer" in load_plain(tiny())._no_split_modules


@relies_on("_weight_conversions")
def test_transformers_undoes_the_weight_conversions_of_a_model(tiny):
    module, name = load_plain(tiny("mixtral")), "model.layers.0.mlp.gate.weight"
    assert module._weight_conversions
    assert name not in revert_weight_conversion(module, {name: torch.zeros(4, 32)})
    module._weight_conversions = []
    assert name in revert_weight_conversion(module, {name: torch.zeros(4, 32)})


@relies_on("_keys_to_ignore_on_load_missing")
def test_transformers_models_name_the_constants_that_a_checkpoint_may_lack():
    assert "final_logits_bias" in transformers.BartForConditionalGeneration._keys_to_ignore_on_load_missing


@relies_on("_keep_in_fp32_modules_strict")
def test_transformers_models_have_keep_in_fp32_modules_strict():
    assert "e_score_correction_bias" in transformers.Glm4MoeForCausalLM._keep_in_fp32_modules_strict


@relies_on("_is_expert_parallel")
def test_transformers_experts_have_is_expert_parallel(tiny):
    assert load_plain(tiny("qwen3_moe")).model.layers[0].mlp.experts._is_expert_parallel is False


def test_transformers_calls_maybe_distribute_model_before_it_reads_weights(tiny, monkeypatch):
    """The name is public, but rlx replaces the method, which nothing promises to allow."""
    devices = []

    def note(model, *_):
        devices.append(model.device.type)
        return model

    monkeypatch.setattr(transformers.PreTrainedModel, "maybe_distribute_model", staticmethod(note))
    transformers.AutoModelForCausalLM.from_pretrained(tiny(), distributed_config={"tp_size": 1})
    assert devices == ["meta"]


@relies_on("_is_hf_initialized")
def test_transformers_initializes_only_the_weights_without_is_hf_initialized(tiny):
    loaded = load_plain(tiny()).model.norm.weight
    assert loaded._is_hf_initialized
    assert initialization.zeros_(loaded).all()


@relies_on("_parameters")
def test_torch_modules_compute_with_what_is_in_parameters():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer._parameters["weight"] = torch.tensor([[3.0]])
    assert layer(torch.ones(1)).item() == 3


@relies_on("_forward_hooks", "_forward_pre_hooks")
def test_torch_modules_list_their_forward_hooks_and_forward_pre_hooks():
    layer = torch.nn.Identity()
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    assert [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()] == [min, max]


@relies_on("_foreach_mul_", "_foreach_norm")
def test_torch_has_foreach_mul_and_foreach_norm():
    tensors = [torch.tensor([3.0, 4.0])]
    torch._foreach_mul_(tensors, 2.0)
    assert torch._foreach_norm(tensors)[0].item() == 10


@relies_on("_dynamo")
def test_torch_dynamo_has_recompile_limit():
    assert torch._dynamo.config.recompile_limit > 0


@relies_on("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
def test_torch_has_scaled_dot_product_flash_attention_for_cpu():
    query = key = value = torch.ones(1, 1, 2, 4)
    output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    gradients = backward(output, query, key, value, output, log_sums, 0.0, False)
    assert log_sums.shape == (1, 1, 2)
    assert [gradient.shape for gradient in gradients] == [query.shape] * 3


@relies_on("_linear_pointwise")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_torch_mkldnn_has_linear_pointwise():
    product = torch.ops.mkldnn._linear_pointwise(torch.ones(1, 2), torch.ones(1, 2), None, "none", [], "")
    assert product.item() == 2


@relies_on("_internal")
def test_hydra_internal_has_basic_sweeper():
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

    sweep = OverridesParser.create().parse_overrides(["a=1,2"])
    assert BasicSweeper.split_arguments(sweep, max_batch_size=None) == [[["a=1"], ["a=2"]]]


def test_hydra_internal_has_get_args_parser():
    from hydra._internal.utils import get_args_parser

    flags = get_args_parser().parse_intermixed_args(["a=1", "-cd", "d", "-cp", "p", "-cn", "n", "-c", "job", "b=2"])
    assert (flags.overrides, flags.cfg, flags.shell_completion) == (["a=1", "b=2"], "job", False)
    assert (flags.config_dir, flags.config_path, flags.config_name) == ("d", "p", "n")


@relies_on("_get_header_dict")
def test_hydra_has_a_file_source_with_get_header_dict():
    from hydra._internal.core_plugins.file_config_source import FileConfigSource
    from hydra._internal.sources_registry import SourcesRegistry

    assert isinstance(SourcesRegistry.instance().types, dict)
    assert FileConfigSource._get_header_dict("# @package _global_\nrun: {}") == {"package": "_global_"}


@relies_on("_return_value")
def test_hydra_keeps_a_jobs_error_in_return_value():
    job = JobReturn()
    job.return_value = error = ValueError()
    assert job._return_value is error


def test_submitit_has_make_submission_command_and_make_submission_file_text():
    import submitit

    assert submitit.SlurmExecutor._make_submission_command(None, Path("job.sh")) == ["sbatch", "job.sh"]
    assert callable(submitit.SlurmExecutor._make_submission_file_text)


def test_submitit_starts_a_job_with_core_submit():
    assert importlib.util.find_spec("submitit.core._submit")


@pytest.mark.system
def test_the_optuna_sweeper_keeps_its_launcher_in_an_inner_sweeper():
    from hydra_plugins.hydra_optuna_sweeper import _impl, optuna_sweeper

    assert "self.sweeper = OptunaSweeperImpl(" in inspect.getsource(optuna_sweeper)
    assert "self.launcher.launch(overrides, initial_job_idx=" in inspect.getsource(_impl)


@relies_on("_raylet", "_private")
@pytest.mark.system
def test_ray_can_be_made_to_read_its_settings_again():
    import ray

    assert callable(ray._raylet.Config.initialize)
    assert callable(ray._raylet.AuthenticationTokenLoader.instance().reset_cache)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services.get_node_ip_address)


@relies_on("_temp_dir")
@pytest.mark.system
def test_ray_init_takes_temp_dir():
    import ray

    assert '"_temp_dir"' in inspect.getsource(ray.init)


@relies_on("_set_cuda_rng_state", "_get_model_param_range_map")
@pytest.mark.system
def test_megatron_has_set_cuda_rng_state_and_get_model_param_range_map():
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel import random

    assert callable(random._set_cuda_rng_state)
    assert callable(DistributedOptimizer._get_model_param_range_map)


@relies_on("_transformers")
@pytest.mark.system
def test_automodel_has_transformers_auto_model():
    from nemo_automodel._transformers import auto_model

    assert auto_model.torch is torch


@relies_on("_compute_concentration_and_inv_freq")
@pytest.mark.system
def test_automodel_takes_its_frequencies_from_compute_concentration_and_inv_freq():
    from nemo_automodel.components.models.gpt_oss import rope_utils

    assert "._compute_concentration_and_inv_freq()" in inspect.getsource(rope_utils.position_ids_to_freqs_cis)


@relies_on("_release_ipc_counter_cuda")
def test_torch_has_release_ipc_counter_cuda():
    assert inspect.isbuiltin(torch.UntypedStorage._release_ipc_counter_cuda)
    source = inspect.getsource(torch.TypedStorage._release_ipc_counter)
    assert "UntypedStorage._release_ipc_counter_cuda(*args" in source


@relies_on("_C")
def test_torch_has_disable_torch_function():
    with Float32Arithmetic(), torch._C.DisableTorchFunction():
        assert torch.nn.functional.embedding(torch.tensor([0]), torch.ones(1, 1).bfloat16()).dtype == torch.bfloat16


@relies_on("_resolve_under_cwd_or_install", "_config_aliases")
@pytest.mark.system
@pytest.mark.parametrize(
    ("module", "name"),
    [("nemo_gym", "_resolve_under_cwd_or_install"), ("nemo_gym._config_aliases", "legacy_config_path_alias")],
)
def test_gym_has(module, name):
    assert subprocess.run([ROOT / ".venvs/gym/bin/python", "-c", f"from {module} import {name}"]).returncode == 0


DOCUMENTED_BY_PYTHON = {"_asdict", "_exit", "_getframe"}
HELD_BY_CHECK_TRTLLM = {"_torch", "_weights_removed", "_inject_worker_extension"}  # tests cannot install that package


def names_read(node):
    match node:
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return [name]
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
            return [name]
        case ast.ImportFrom(module=str(path)) | ast.alias(name=path):
            return path.split(".")
    return []


def names_defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(ast.Name(id="self" | "cls"), name, ast.Store()):
            return [name]
    return []


def test_no_other_private_name_is_used():
    """A name counts as another library's if rlx defines it nowhere. Hydra's `_target_` and its kin are public."""
    nodes = {path: list(ast.walk(ast.parse(path.read_text()))) for path in Path(rlx.__file__).parent.rglob("*.py")}
    defined = {name for found in nodes.values() for node in found for name in names_defined(node)}
    untested = {
        f"{path}:{node.lineno} {name}"
        for path, found in nodes.items()
        for node in found
        for name in names_read(node)
        if name.startswith("_") and not name.endswith("__") and name not in ("_target_", "_convert_", "_recursive_")
        if name not in defined and name not in TESTED | DOCUMENTED_BY_PYTHON | HELD_BY_CHECK_TRTLLM
    }
    assert not untested, "Use a public name, or add a test of this one to this file."
