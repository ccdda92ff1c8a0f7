import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replayline.pipeline.target_cache import TargetCache


def look_up(cache, keys, version=0):
    """Checks the targets, which are `key + 100 * version`. Returns the keys of each call."""
    keys, calls = np.array(keys, np.uint64), []

    def compute(rows):
        calls.append(keys[rows].tolist())
        return keys[rows] + np.uint64(100 * version)

    targets = cache.targets(keys, version, compute)
    assert targets.tolist() == [key + 100 * version for key in keys.tolist()]
    return calls


def test_only_new_keys_are_computed_once_each_and_in_one_call():
    cache = TargetCache(10)
    assert look_up(cache, [1, 2, 1]) == [[1, 2]]
    assert look_up(cache, [3, 2, 4]) == [[3, 4]]
    assert look_up(cache, [4, 1, 3]) == []
    assert (cache.requested, cache.computed) == (9, 4)


def test_a_new_version_empties_it():
    cache = TargetCache(10)
    look_up(cache, [1, 2])
    assert look_up(cache, [1], version=1) == [[1]]
    assert len(cache) == 1


def test_the_oldest_targets_make_room():
    cache = TargetCache(2)
    look_up(cache, [1, 2, 3])
    assert look_up(cache, [1, 2, 3]) == [[1]]


def test_keys_keep_all_64_bits():
    assert look_up(TargetCache(2), [2**64 - 1, 2**64 - 2]) == [[2**64 - 1, 2**64 - 2]]


def test_padding_is_counted_and_never_exceeds_the_batch():
    cache = TargetCache(10, pad_to=4)
    assert len(look_up(cache, [1, 2, 3, 4, 5])[0]) == 5
    assert look_up(cache, [1, 2, 3, 4, 6]) == [[6] * 4]
    assert cache.computed == 9


def test_vector_targets_are_safe_from_later_writes():
    cache, computed = TargetCache(4), np.ones((2, 3), np.float32)
    cache.targets([1, 2], 0, lambda rows: computed)[:] = 7
    computed[:] = 8
    again = cache.targets([2], 0, None)
    assert (again.tolist(), again.dtype) == ([[1, 1, 1]], np.float32)


@given(
    st.integers(0, 8),
    st.integers(1, 5),
    st.lists(st.tuples(st.lists(st.integers(0, 12), min_size=1), st.integers(0, 1))),
)
def test_any_use_gives_true_targets_within_the_bound(capacity, pad_to, batches):
    cache = TargetCache(capacity, pad_to=pad_to)
    for keys, version in batches:
        look_up(cache, keys, version)
        assert len(cache) <= capacity


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="capacity"):
        TargetCache(-1)
    with pytest.raises(ValueError, match="pad_to"):
        TargetCache(1, pad_to=0)
    with pytest.raises(ValueError, match="compute got 1 rows"):
        TargetCache(4).targets([1, 1], 0, lambda rows: [0.0, 0.0])
