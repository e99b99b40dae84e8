"""flatten, and the listings of a value's leaves."""

import dataclasses
import itertools
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch

from dualplane import EncodeError
from dualplane.codec import describe, flatten
from tests.codec.roundtrip import CODEC, PICKLING, picture
from tests.codec.samples import SAMPLES, Celsius, Colour, Keyed, Opaque, Pair, Point, Rollout


@pytest.mark.parametrize("name", SAMPLES)
def test_any_value_is_rebuilt_from_its_leaves(name):
    tree = flatten(SAMPLES[name])
    assert picture(tree.rebuild(tree.leaves)) == picture(SAMPLES[name])
    assert len(set(tree.paths())) == len(tree.leaves)


@pytest.mark.parametrize("keys", [["b", "a", "c"], [2, "a", None], [(1, 2), Colour.RED, frozenset("xy")]])
def test_dicts_go_by_key_and_come_back_in_their_own_order(keys):
    trees = [flatten({key: keys.index(key) for key in order}) for order in itertools.permutations(keys)]
    assert len({(tree.key, tuple(tree.leaves), tuple(tree.paths())) for tree in trees}) == 1
    rebuilt = trees[-1].rebuild([leaf + 10 for leaf in trees[-1].leaves])
    assert list(rebuilt.items()) == [(keys[2], 12), (keys[1], 11), (keys[0], 10)]


def test_keys_differ_exactly_when_structures_do():
    alike = [
        [0, "text", None, torch.ones(2), np.ones(3), {1}, Opaque()],
        [{"a": 0}, OrderedDict(a=1), Counter(a=1), defaultdict(int, a=torch.ones(1))],
        [[0, 0], [None, np.ones(1)]],
        *([value] for value in ([], (), {}, [0], [[0]], [[], 0], [0, []], [[0], 0], [[0, 0]], (0, 0), deque([0, 0]))),
        *([value] for value in ({"b": 0}, {b"a": 0}, {1: 0}, {"1": 0}, {"a": 0, "b": 0}, {"a": {"b": 0}}, {"a": {}})),
        *([value] for value in (Pair(0, 0), Point(0), Rollout(0), Celsius(0), Keyed(a=0, b=0), Keyed(b=0, a=0))),
    ]
    keys = [{flatten(value).key for value in values} for values in alike]
    assert all(len(group) == 1 for group in keys)
    assert len(set.union(*keys)) == len(alike)


def test_paths_and_containers():
    tree = flatten({"b": Rollout(Point(1), Celsius(2)), "a": OrderedDict({3: (4,)})})
    assert dict(zip(tree.paths(), tree.leaves, strict=True)) == {
        "value['a'][3][0]": 4,
        "value['b'].notes": 2,
        "value['b'].reward.x": 1,
        "value['b'].reward.y": 0,
    }
    assert tree.containers()[:3] == [("value", "dict"), ("value['a']", "OrderedDict"), ("value['a'][3]", "tuple")]


def test_a_state_dicts_metadata_is_kept_but_is_no_leaf():
    state = torch.nn.Linear(1, 1).state_dict()
    tree = flatten(state)
    assert tree.paths() == ["value['bias']", "value['weight']"]
    assert tree.rebuild([1, 2])._metadata == state._metadata


def test_a_class_need_not_be_findable():
    local = dataclasses.make_dataclass("Local", ["x"])
    assert flatten(local(1)).rebuild([2]) == local(2)


@pytest.mark.parametrize("mapping", [{(torch.ones(1),): 1}, {float("nan"): 1, float("nan"): 2}])
def test_keys_that_ranks_could_not_pair_are_refused(mapping):
    with pytest.raises(EncodeError, match=r"value\[0\].*cannot pair up keys"):
        flatten([mapping])


def test_rebuilding_needs_every_leaf():
    with pytest.raises(ValueError, match="2 leaves, got 1"):
        flatten([1, 2]).rebuild([1])


def test_describe():
    leaves = [torch.ones(8), torch.tensor(1), SAMPLES["coo"], np.ones((2, 3), "i2"), np.float32(1), 1, None, Opaque()]
    words = ["float32[8]", "int64[]", "sparse_coo float32[4, 4]", "numpy int16[2, 3]", "numpy float32", "int", "None"]
    assert list(map(describe, leaves)) == [*words, "Opaque"]


def test_leaves_give_the_bytes_that_travel():
    weights = torch.ones(4)
    value = {"run": Rollout(weights, {"name": "abc"}), "tied": weights, "array": np.ones(2), "sparse": SAMPLES["coo"]}
    assert [(path, spec and spec.shape, size) for path, spec, size in CODEC.leaves(value)] == [
        ("value['run'].reward", (4,), 16),
        ("value['run'].notes['name']", None, 4),
        ("value['tied']", (4,), 0),
        ("value['array']", (2,), 16),
        ("value['sparse'].indices", (2, 4), 64),
        ("value['sparse'].values", (4,), 16),
    ]


@pytest.mark.parametrize("name", SAMPLES)
def test_an_outline_accounts_for_every_tensor(name):
    skeleton, tensors, _ = CODEC.split(SAMPLES[name])
    assert {index for _, index in CODEC.outline(skeleton)} - {None} == set(range(len(tensors)))


def test_an_outline_needs_no_classes(monkeypatch):
    skeleton, _, _ = PICKLING.split({Colour.RED: Rollout(torch.ones(1), Opaque(w=torch.ones(1))), (1, 2): 3})
    for name in ("Colour", "Rollout", "Opaque"):
        monkeypatch.delattr(f"tests.codec.samples.{name}")
    assert CODEC.outline(skeleton) == [
        ("value[<Colour>].reward", 0),
        ("value[<Colour>].notes", None),
        ("value[<Colour>].notes<pickled>[0]", 1),
        ("value[(1, 2)]", None),
    ]
