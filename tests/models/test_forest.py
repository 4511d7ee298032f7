import numpy as np
import pytest
import torch

from rlx.models.attention import LayerOptions
from rlx.models.forest import grow_forest
from rlx.models.tree_attention import TreeAttention
from tests.support.forests import random_sequences


@pytest.mark.parametrize("seed", range(20))
def test_a_forest_holds_each_prefix_once_and_its_ends_mark_ancestors(seed):
    sequences = random_sequences(np.random.default_rng(seed), 12, vocabulary=300 if seed % 2 else 3)
    forest = grow_forest(sequences)

    prefixes = {}
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert forest.token_ids[path].tolist() == sequence.tolist()
        assert forest.positions[path].tolist() == list(range(len(sequence)))
        prefixes |= {node: tuple(sequence[: depth + 1]) for depth, node in enumerate(path)}
    assert len(set(prefixes.values())) == len(forest)
    for key, ancestor in prefixes.items():
        for query, prefix in prefixes.items():
            assert (key <= query < forest.ends[key]) == (prefix[: len(ancestor)] == ancestor)


def test_without_sharing_every_token_is_kept():
    sequences = random_sequences(np.random.default_rng(0), 12)
    assert len(grow_forest(sequences, share=False)) == sum(map(len, sequences))


@pytest.mark.parametrize("block", [1, 7, 1000])
@pytest.mark.parametrize(("window", "softcap", "has_sinks"), [(None, None, False), (4, None, False), (5, 0.7, True)])
def test_tree_attention_equals_dense_attention_with_its_gradients(device, block, window, softcap, has_sinks):
    forest = grow_forest(random_sequences(np.random.default_rng(block), 8))
    size = len(forest)
    torch.manual_seed(0)
    shapes = [(2, 3, size, 8), (2, size, 8), (2, size, 16), (6,)]
    query, key, value, sinks = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    inputs = (query, key, value, sinks) if has_sinks else (query, key, value)

    visible = torch.zeros(size, size, dtype=torch.bool, device=device)
    for path in forest.paths:
        for depth, node in enumerate(path):
            visible[node, path[max(0, depth + 1 - (window or size)) : depth + 1]] = True
    scores = query @ key[:, None].mT * 0.3
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible, -torch.inf)
    if has_sinks:
        scores = torch.cat([scores, sinks.view(2, 3, 1, 1).expand(2, 3, size, 1)], -1)
    expected = scores.softmax(-1)[..., :size] @ value[:, None]

    tree = TreeAttention(*(torch.tensor(array, device=device) for array in (forest.ends, forest.positions)), block)
    found = tree(query, key, value, LayerOptions(0.3, window, softcap, sinks if has_sinks else None))
    weights = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(output, inputs, weights) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
