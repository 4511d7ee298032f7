import pytest

from rlx.config.algorithms import GrpoConfig
from rlx.config.clusters import ClusterConfig
from rlx.config.engines import GenerationConfig
from rlx.config.layout import plan_layout
from rlx.config.policies import PolicyConfig
from rlx.config.schema import Config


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
