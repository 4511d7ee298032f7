import sys

import pytest

from rlx.config import engine_options
from rlx.config.engine_options import EngineOptions, check_engine_options
from rlx.config.engines import GenerationConfig, SglangConfig, TrtllmConfig, VllmConfig
from tests.support.engines import DOUBLES


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        pytest.param(VllmConfig, "gpu_memory_utilization", "gpu_memory_utilisation", marks=pytest.mark.system),
        pytest.param(SglangConfig, "mem_fraction_static", "mem_fraction_statik", marks=pytest.mark.matrix),
    ],
)
def test_a_misspelt_option_is_refused_by_the_real_engine(schema, right, wrong):
    found = check_engine_options(schema(engine_args={schema.name: {right: 0.5, wrong: 0.5}}))
    key = f"generation.engine_args.{schema.name}.{wrong}"
    assert found == EngineOptions([f"{key} is not an option of {schema.package}. Did you mean {right}?"])


@pytest.mark.system
def test_nested_options_are_checked_too(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", DOUBLES)
    options = {"max_num_tokens": 1, "zzz": 1, "kv_cache_config": {"dtype": "fp8", "enable_blok_reuse": False}}
    top, nested = check_engine_options(TrtllmConfig(python=sys.executable, engine_args={"trtllm": options})).problems
    assert top.startswith("generation.engine_args.trtllm.zzz is not an option of tensorrt_llm. See")
    assert nested.startswith("generation.engine_args.trtllm.kv_cache_config.enable_blok_reuse is not")
    assert nested.endswith("Did you mean enable_block_reuse?")


def test_what_cannot_be_checked_is_named_with_the_reason(monkeypatch):
    monkeypatch.setattr(engine_options, "built_pythons", lambda name: [])
    options = {"vllm": {"anything": 1}}
    assert check_engine_options(VllmConfig(engine_args=options)) == EngineOptions(
        unchecked="the names in generation.engine_args.vllm, since vllm is not installed here"
    )
    found = check_engine_options(VllmConfig(engine_args=options, python=sys.executable))
    assert not found.problems
    assert "does not import here (ModuleNotFoundError: No module named 'vllm')" in found.unchecked


def test_nothing_is_started_for_an_engine_without_options():
    assert check_engine_options(VllmConfig(python="/no/such/python")) == EngineOptions()
    assert check_engine_options(GenerationConfig(engine_args={"vllm": {"anything": 1}})) == EngineOptions()
