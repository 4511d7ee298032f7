import pytest

from rlx.config.algorithms import GrpoConfig
from rlx.config.clusters import ClusterConfig
from rlx.config.engines import GenerationConfig, SglangConfig, TrtllmConfig, VllmConfig
from rlx.config.layout import Device, plan_layout
from rlx.config.policies import PolicyConfig
from rlx.config.schema import Config
from rlx.errors import UserError


@pytest.mark.parametrize(
    ("staleness", "nodes", "gpus", "workers", "expected"),
    [
        (0, 2, 8, None, "16 training ranks on nodes 0-1 and 16 engines on nodes 0-1, on the same GPUs"),
        (1, 16, 8, None, "64 training ranks on nodes 0-7 and 64 engines on nodes 8-15, on separate GPUs"),
        (1, 1, 8, 2, "2 training ranks on node 0 and 6 engines on node 0, on separate GPUs"),
        (1, 1, 1, None, "1 training rank on node 0 and 1 engine on node 0, on the same GPUs"),
        (1, 2, 0, 2, "2 training ranks on node 0 and 1 engine on node 1, on CPUs"),
    ],
)
def test_each_process_has_a_device_of_its_own_kind(staleness, nodes, gpus, workers, expected):
    groups = {"policy": PolicyConfig(workers=workers), "generation": GenerationConfig()}
    config = Config(algorithm=GrpoConfig(max_staleness=staleness), cluster=ClusterConfig(nodes=nodes), **groups)
    layout = plan_layout(config, gpus)
    assert str(layout) == expected
    if gpus:
        assert all(len(set(places)) == len(places) for places in (layout.ranks, layout.workers))
        assert set(layout.ranks).isdisjoint(layout.workers) != layout.colocated


def spanning(generation, staleness, nodes, gpus):
    groups = {"policy": PolicyConfig(), "generation": generation, "cluster": ClusterConfig(nodes=nodes)}
    return plan_layout(Config(algorithm=GrpoConfig(max_staleness=staleness), **groups), gpus)


@pytest.mark.parametrize(
    ("staleness", "nodes", "gpus", "span", "replicas", "engine_nodes", "text"),
    [
        (0, 2, 8, 16, None, [[0, 1]], "16 training ranks on nodes 0-1 and 1 engine on nodes 0-1, on the same GPUs"),
        (1, 8, 4, 8, None, [[4, 5], [6, 7]], "on nodes 0-3 and 2 engines of 2 nodes each on nodes 4-7, on separate"),
        (1, 7, 8, 16, None, [[5, 6]], "40 training ranks on nodes 0-4 and 1 engine on nodes 5-6"),
        (0, 4, 0, 2, 2, [[0, 1], [2, 3]], "2 engines of 2 nodes each on nodes 0-3, on CPUs"),
        (0, 2, 0, 2, None, [[0], [1]], "2 engines on nodes 0-1, on CPUs"),
    ],
)
def test_an_engine_larger_than_a_node_takes_whole_nodes(staleness, nodes, gpus, span, replicas, engine_nodes, text):
    layout = spanning(VllmConfig(tensor_parallel=span, replicas=replicas), staleness, nodes, gpus)
    assert text in str(layout)
    for index, expected in enumerate(engine_nodes):
        devices = [Device(node, gpu) for node in expected for gpu in range(gpus) or [None] * (span // len(expected))]
        assert layout.replicas[index] == devices
        assert [part[0].node for part in layout.engine_parts(index)] == expected
    assert len(layout.replicas) == len(engine_nodes)


@pytest.mark.parametrize(
    ("generation", "message"),
    [
        (VllmConfig(tensor_parallel=12), "Choose a multiple of 8"),
        (VllmConfig(tensor_parallel=32), "need 32 GPUs at generation.tensor_parallel=32"),
        (TrtllmConfig(tensor_parallel=16), "generation=trtllm cannot span nodes"),
        (SglangConfig(tensor_parallel=16, engine_args={"sglang": {"dist_init_addr": "a:1"}}), "is rlx's to set"),
    ],
)
def test_an_engine_that_cannot_span_its_nodes_is_refused(generation, message):
    with pytest.raises(UserError, match=message):
        spanning(generation, 0, 2, 8)
