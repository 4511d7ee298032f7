"""The GPU's tree attention. A CPU runs its mask and its forward pass, without the compiled kernel."""

import numpy as np
import pytest
import torch

from rlx.models.attention import LayerOptions
from rlx.models.flex_attention import BLOCK, FlexTreeAttention, padded_length
from rlx.models.forest import grow_forest
from rlx.models.tree_attention import TreeAttention
from tests.support.models import relative_error


def long_forest(seed):
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(1000, size=rng.integers(100, 500)) for _ in range(2)]
    return grow_forest(
        [np.append(p, rng.integers(1000, size=rng.integers(1, 300))).astype(np.int32) for p in prompts * 3]
    )


def marked(counts, columns):
    blocks = torch.zeros(columns.shape[-2:], dtype=torch.bool)
    for row, count in enumerate(counts.flatten()):
        blocks[row, columns[0, 0, row, :count].long()] = True
    return blocks


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("seed", range(3))
def test_the_listed_blocks_cover_each_visible_pair_and_full_ones_hide_none(seed, window):
    forest = long_forest(seed)
    visible = torch.eye(length := padded_length(len(forest)), dtype=torch.bool)
    for path in map(torch.from_numpy, forest.paths):
        visible[path[:, None], path] |= torch.ones(len(path), len(path)).tril().triu(1 - (window or length)).bool()
    mask = FlexTreeAttention(torch.from_numpy(forest.ends), torch.from_numpy(forest.positions)).mask(window)
    partial, full = marked(mask.kv_num_blocks, mask.kv_indices), marked(mask.full_kv_num_blocks, mask.full_kv_indices)
    blocks = visible.view(-1, BLOCK, length // BLOCK, BLOCK).transpose(1, 2).flatten(2)
    assert torch.equal(mask.mask_mod(0, 0, torch.arange(length)[:, None], torch.arange(length)), visible)
    assert (partial | full)[blocks.any(2)].all() and blocks.all(2)[full].all() and not (partial & full).any()
    if not window:
        assert torch.equal(partial | full, blocks.any(2)) and torch.equal(full, blocks.all(2))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "options", [{}, {"window": 50, "softcap": 2.0, "sinks": torch.arange(4.0)}], ids=["plain", "all"]
)
def test_it_computes_what_the_blockwise_attention_does(device, options):
    forest, generator = long_forest(0), torch.Generator().manual_seed(0)
    tree = [torch.tensor(array, device=device) for array in (forest.ends, forest.positions)]
    dim, dtype, tolerance = (128, torch.bfloat16, 1e-2) if device == "cuda" else (16, torch.float32, 1e-5)
    shapes = [(2, 2, len(forest), dim), (2, len(forest), dim), (2, len(forest), dim)]
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    inputs = [tensor.requires_grad_(device == "cuda") for tensor in inputs]  # a CPU has no backward kernel
    options = LayerOptions(
        dim**-0.5, **{name: value.to(device) if name == "sinks" else value for name, value in options.items()}
    )
    found = FlexTreeAttention(*tree)(*inputs, options).float()
    expected = TreeAttention(*tree, block=128)(*(tensor.float() for tensor in inputs), options)
    assert relative_error(found.detach(), expected.detach()) < tolerance
    if device == "cuda":
        gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in (found, expected))
        assert max(map(relative_error, *gradients)) < 2 * tolerance


def test_lengths_fall_into_few_sizes():
    assert len({padded_length(tokens) for tokens in range(1, 131_073)}) == 8
