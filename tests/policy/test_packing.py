import numpy as np
import pytest

from rlx.models.forest import grow_forest
from rlx.policy.packing import balance, pack
from tests.support.forests import random_samples


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_every_unit_is_packed_once_within_the_budget(seed, share):
    rng = np.random.default_rng(seed)
    units = [[sequence.token_ids for sequence in sample.sequences] for sample in random_samples(rng, 20)]
    budget = rng.integers(10, 200)
    batches = pack(units, budget, share)
    assert sorted(index for batch in batches for index in batch) == list(range(20))
    for batch in batches:
        assert len(batch) == 1 or len(grow_forest([s for index in batch for s in units[index]], share)) <= budget


def test_a_micro_batch_stretches_only_to_keep_a_long_prefix_whole():
    units = [[np.array([prompt] * 50 + [sample] * 10, np.int32)] for sample in range(8) for prompt in (10, 11)]
    assert [len(batch) for batch in pack(units, 70, share=True, limit=280)] == [8, 8]


def test_cuts_fall_between_groups_where_they_can():
    units = [[np.array([prompt] * 50 + [sample] * 10, np.int32)] for sample in range(4) for prompt in range(3)]
    assert [sorted({index % 3 for index in batch}) for batch in pack(units, 160, share=True)] == [[0], [1], [2]]


@pytest.mark.parametrize("parts", [2, 3, 8, 50])
def test_ranks_get_every_unit_once_and_about_equal_work(parts):
    rng = np.random.default_rng(parts)
    prompts = [rng.integers(1000, size=rng.integers(20, 200)) for _ in range(24)]
    units = [[np.append(p, rng.integers(1000, size=rng.integers(5, 100))).astype(np.int32)] for p in prompts * 8]
    shares = balance(units, parts, share=True, hidden_size=10**6)
    assert sorted(index for share in shares for index in share) == list(range(len(units)))
    tokens = [len(grow_forest([units[index][0] for index in share])) for share in shares]
    whole = len(grow_forest([unit[0] for unit in units]))
    assert max(tokens) < 1.05 * whole / parts + 300


def test_units_are_in_the_order_of_their_bytes_however_long_their_common_prefixes_are():
    rng = np.random.default_rng(0)
    prefix = rng.integers(1000, size=4000)
    lengths = rng.choice([1, 255, 256, 257, 768, 1792, 4000], size=200)
    sequences = [np.append(prefix[:n], rng.integers(254, 258, size=rng.integers(3))).astype(np.int32) for n in lengths]
    [order] = pack([[sequence] for sequence in sequences], 10**9, share=True)
    assert order == sorted(range(200), key=lambda index: sequences[index].tobytes())
