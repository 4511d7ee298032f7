"""What the driver does with a stored array is done to the array itself, in the actor that is sent it."""

import asyncio

import numpy as np
import pytest

from rlx.bulk import Stored, answering_through_object_store, as_bulk, concatenate, fetched
from rlx.cluster.ray.serialization import pack, unpack_arguments, unpack_result
from rlx.records import KeptSets, TokenSequence, TrainingSample


class Reference:
    """As Ray's, this gives its object when it is awaited."""

    def __init__(self, content):
        self._content = content

    def __await__(self):
        return asyncio.sleep(0, self._content).__await__()


def stored(*arrays):
    """What the driver finds in the result of an actor that has marked these arrays."""
    bulk = []
    with answering_through_object_store():
        message = pack([as_bulk(array) for array in arrays], "A result", bulk)
    return unpack_result(message, Reference(bulk))


def sent(value):
    return asyncio.run(unpack_arguments(pack(value, "An argument")))


def test_outside_an_actor_an_array_stays_as_it_is():
    array = np.arange(3)
    assert as_bulk(array) is array and fetched(array) is array


def test_rows_are_selected_and_joined_where_they_are_fetched():
    first, second = stored(np.int32([[0, 1], [2, 3]]), np.int32([[4, 5]]))
    joined = concatenate([first, np.int32([[8, 9]]), second])
    selected = joined[1:][np.array([2, 0, 0])]
    assert isinstance(selected, Stored)
    assert [array.tolist() for array in sent([selected, joined[2:3]])] == [[[4, 5], [2, 3], [2, 3]], [[8, 9]]]


@pytest.mark.parametrize("tokens", [slice(1, 3), np.array([0, 3]), slice(0, 0)])
def test_a_samples_columns_are_those_of_the_same_tokens_when_stored(tokens):
    sets, top_k = [[5, 9], [6], [1, 2, 3], [7, 8]], np.arange(8, dtype=np.int32).reshape(4, 2)
    kept = KeptSets.of(sets)
    token_ids, top_k_ids = stored(kept.token_ids, top_k)
    sequence = TokenSequence(np.int32([4, 5, 6, 1, 7]), np.arange(5) > 0)
    columns = TrainingSample([sequence], top_k_ids=top_k_ids, kept_sets=KeptSets(token_ids, kept.sizes)).columns(tokens)
    expected = [sets[token] for token in np.arange(4)[tokens]]
    assert columns["kept_sets"].sizes.tolist() == list(map(len, expected))
    columns = sent(columns)
    assert columns["kept_sets"].tolist() == expected
    assert columns["top_k_ids"].tolist() == top_k[tokens].tolist()


@pytest.mark.parametrize("read", [fetched, np.asarray, list, lambda array: np.concatenate([array, array])])
def test_reading_in_the_driver_is_an_error_and_never_a_wrong_array(read):
    with pytest.raises(TypeError, match="only an actor that is sent it can read it"):
        read(*stored(np.arange(3)))
