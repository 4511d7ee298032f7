"""What the outside engines are told on a GPU. The memory that they then take is worked out by their own rules."""

import importlib
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from rlx.cluster.spanning import EnginePart
from rlx.config.engines import SglangConfig, TrtllmConfig
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.generation import gpu_memory
from rlx.generation.base import DeviceSharing
from rlx.generation.sglang import server
from rlx.generation.sglang.engine import SglangEngine
from rlx.generation.trtllm.arguments import llm_arguments
from rlx.generation.trtllm.engine import TrtllmEngine
from tests.support.models import load_plain
from tests.support.runs import ROOT

SLEEPING = DeviceSharing(colocated=True, sleeps=True, memory_share=0.5)


@pytest.fixture
def trtllm(tiny, monkeypatch):
    """The arguments on a GPU with so many times the weights' size free, of a total of 10 times."""
    monkeypatch.syspath_prepend(ROOT / "tests/doubles")
    # Without its __init__, which would import Ray.
    package = importlib.util.module_from_spec(importlib.util.find_spec("tensorrt_llm"))
    monkeypatch.setitem(sys.modules, "tensorrt_llm", package)
    weight_bytes = 2 * load_plain(tiny()).num_parameters()

    def arguments(sharing, free=10, tensor_parallel=1, **options):
        monkeypatch.setattr(gpu_memory, "free_and_total", lambda: (free * weight_bytes, 10 * weight_bytes))
        config = TrtllmConfig(tensor_parallel=tensor_parallel, engine_args={"trtllm": options})
        engine = TrtllmEngine(config, model=ModelConfig(name=tiny()), device="cuda", sharing=sharing)
        engine.max_seq_len = 100
        return llm_arguments(engine)

    yield arguments
    for name in [name for name in sys.modules if name.startswith("tensorrt_llm.")]:
        del sys.modules[name]


@pytest.mark.parametrize(("free", "tensor_parallel"), [(10, 1), (7, 1), (7, 2)])
def test_trtllm_takes_its_share_of_the_total_for_weights_and_cache(trtllm, free, tensor_parallel):
    fraction = trtllm(SLEEPING, free, tensor_parallel)["kv_cache_config"].free_gpu_memory_fraction
    weights = 1 / tensor_parallel
    assert weights + fraction * (free - weights) == pytest.approx(5)


def test_trtllm_leaves_room_on_a_fuller_gpu_and_refuses_weights_that_cannot_fit(trtllm):
    assert trtllm(SLEEPING, free=4)["kv_cache_config"].free_gpu_memory_fraction == 0.9
    with pytest.raises(UserError, match=r"Raise generation\.tensor_parallel"):
        trtllm(DeviceSharing(memory_share=0.05))


def test_trtllm_is_prepared_for_sleep_only_if_it_will_sleep(trtllm):
    sleeping, staying = trtllm(SLEEPING), trtllm(DeviceSharing(colocated=True))
    assert sleeping["kv_cache_config"].use_kv_cache_manager_v2 is False
    assert {tag.value for tag in sleeping["sleep_config"].restore_modes} == {"model_weights", "kv_cache"}
    assert staying["kv_cache_config"].use_kv_cache_manager_v2 == "auto"
    assert "sleep_config" not in staying


def test_trtllm_has_a_graph_for_every_batch_and_the_users_options_win(trtllm):
    arguments = trtllm(SLEEPING)
    graphs = arguments["cuda_graph_config"]
    assert (graphs.enable_padding, graphs.max_batch_size) == (True, arguments["max_batch_size"])
    assert arguments["model_kwargs"] == {"dtype": "bfloat16"}
    cache = {"free_gpu_memory_fraction": 0.3, "use_kv_cache_manager_v2": True}
    arguments = trtllm(SLEEPING, free=0, cuda_graph_config=None, kv_cache_config=cache)
    assert arguments["cuda_graph_config"] is None
    assert vars(arguments["kv_cache_config"]).items() >= cache.items()


def test_sglang_takes_its_share_of_the_total(monkeypatch):
    monkeypatch.setattr(gpu_memory, "free_and_total", lambda: (60, 80))
    engine = SglangEngine(SglangConfig(), model=ModelConfig(name="any"), device="cuda", sharing=SLEEPING)
    engine.max_seq_len = 100
    arguments = engine._arguments()
    assert arguments["mem_fraction_static"] * 60 == pytest.approx(40)
    assert arguments["enable_memory_saver"]


def test_the_parts_of_sglang_agree_on_the_fraction_that_suits_the_fullest_gpu(monkeypatch):
    free_by_thread = threading.local()
    monkeypatch.setattr(gpu_memory, "free_and_total", lambda: (free_by_thread.bytes, 80))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "False")  # so that it is restored
    context = {"model": ModelConfig(name="any"), "device": "cuda", "sharing": SLEEPING}
    addresses = ("127.0.0.2", "127.0.0.3")
    parts = [SglangEngine(SglangConfig(), part=EnginePart(rank, addresses), **context) for rank in range(2)]
    port = parts[0].rendezvous_port()

    def arguments(engine, free):
        free_by_thread.bytes, engine.max_seq_len = free, 100
        engine.span.join(port)
        return engine._arguments()

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(arguments, parts, (70, 50)))
    assert [part["mem_fraction_static"] * 50 for part in found] == pytest.approx([40, 40])
    assert [(part["node_rank"], part["dist_init_addr"]) for part in found] == [
        (rank, f"127.0.0.2:{port}") for rank in range(2)
    ]


def test_sglang_gets_the_two_projections_that_it_fuses_in_one_call():
    class Model:
        def load_weights(self, pairs):
            calls.append([name for name, _ in pairs])

    calls, query, partner = [], "layers.0.q_a_proj.weight", "layers.0.kv_a_proj_with_mqa.weight"
    for bucket in (["embedding", query], ["norm"], [partner]):
        server._load_in_pairs(Model(), [(name, torch.zeros(1)) for name in bucket])
    assert calls == [["embedding"], ["norm"], [query, partner]]


def test_sglang_empties_torchs_cache_once_it_has_loaded_the_last_tensor(monkeypatch):
    calls, model = [], torch.nn.Linear(1, 1)
    model.load_weights = lambda _: calls.append("load")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("empty"))
    server._load_in_pairs(model, [("layers.0.q_a_proj.weight", torch.zeros(1))])
    server._end_update(model)
    assert calls == ["load", "empty"]


def test_vllm_empties_torchs_cache_once_its_reload_has_finished(monkeypatch):
    calls, vllm, worker = [], mock.MagicMock(), mock.MagicMock()
    vllm.finish_reload = lambda *_: calls.append("finish")
    worker.model_runner.get_model.return_value = torch.nn.Linear(1, 1)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("empty"))
    for name in ("vllm.config", "vllm.model_executor.model_loader.reload"):
        monkeypatch.setitem(sys.modules, name, vllm)
    runpy.run_path(ROOT / "src/rlx/generation/vllm/extension.py")["Extension"].rlx_end(worker)
    assert calls == ["finish", "empty"]


@pytest.mark.gpu
def test_the_memory_that_nvml_reports_is_cudas():
    pytest.importorskip("pynvml", reason="the engines' virtualenvs have it, and this one does not")
    free, total = gpu_memory.free_and_total()
    assert total == torch.cuda.mem_get_info()[1]
    assert 0 < free < total
