"""An object in several places travels once and arrives as one, and no walk takes time for each path to it."""

import dataclasses
from collections import OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dualplane import DecodeError, EncodeError, MismatchError
from dualplane.codec import flatten
from dualplane.codec.skeleton import LARGE, MAX_DEPTH
from tests.codec.roundtrip import CODEC, native, picture, portable, send, send_into
from tests.codec.samples import Celsius, Keyed, Pair, Rollout

pytestmark = pytest.mark.timeout(60, method="thread")  # A signal does not end a loop in C.


@dataclasses.dataclass(eq=False)
class Vertex:
    parents: tuple


def objects(*items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


# How to put a value in two places, and how to get at those.
CONTAINERS = {
    "tuple": (lambda v: (v, v), tuple),
    "list": (lambda v: [v, v], tuple),
    "dict": (lambda v: {"a": v, "b": v}, dict.values),
    "dict by number": (lambda v: {1: v, 2: v}, dict.values),
    "OrderedDict": (lambda v: OrderedDict(a=v, b=v), OrderedDict.values),
    "deque": (lambda v: deque([v, v]), tuple),
    "namedtuple": (lambda v: Pair(v, v), tuple),
    "dataclass": (lambda v: Rollout(v, v), lambda v: vars(v).values()),
    "namespace": (lambda v: SimpleNamespace(a=v, b=v), lambda v: vars(v).values()),
}
LEAVES = {
    "object array": (lambda v: objects(v, v), tuple),
    "exception": (lambda v: ValueError(v, v), lambda v: v.args),
    "slice": (lambda v: slice(v, v), lambda v: (v.start, v.stop)),
}


def doubled(wrap, leaf, levels=60):
    for _ in range(levels):
        leaf = wrap(leaf)
    return leaf


def bottom(value, parts, levels=60):
    """The leaf of a `doubled` value, all of whose levels must be shared."""
    for _ in range(levels):
        value, other = parts(value)
        is_shared = value is other  # An assertion that failed on these would print them.
        assert is_shared
    return value


@pytest.mark.parametrize("walks", [native, portable])
@pytest.mark.parametrize("name", [*CONTAINERS, *LEAVES])
def test_sixty_doublings_arrive_shared(name, walks):
    wrap, parts = (CONTAINERS | LEAVES)[name]
    value = doubled(wrap, [torch.ones(1)])
    with walks():
        skeleton, _, _ = CODEC.split(value)
        assert bottom(send(value), parts) == [1]
    assert len(skeleton) < 3000
    assert len(CODEC.outline(skeleton)) < 200


@pytest.mark.parametrize("name", CONTAINERS)
def test_they_are_matched_and_flattened(name):
    wrap, parts = CONTAINERS[name]
    value = doubled(wrap, [torch.ones(1)])
    target = torch.zeros(1)
    assert bottom(send_into(value, doubled(wrap, [target])), parts)[0] is target
    assert target == 1
    assert send_into(0, doubled(wrap, [0])) == 0
    tree = flatten(value)
    assert len(tree.leaves) == len(tree.paths()) == 1
    assert len(tree.containers()) == 121
    assert bottom(tree.rebuild([5]), parts) == [5]
    assert tree.key == flatten(send(value)).key != flatten(doubled(wrap, [0, 0])).key


def test_an_object_that_hashes_by_identity_may_hold_them_as_a_key_or_a_member():
    vertex = doubled(lambda v: Vertex((v, v)), None)
    first, by_vertex, members = send([vertex, {vertex: 1}, {vertex, None}])
    assert [by_vertex[first], first in members] == [1, True]


def test_errors_come_after_them(monkeypatch):
    value = doubled(lambda v: (v, v), [0])
    with pytest.raises(EncodeError, match=r"^value\[1\] cannot be sent"):
        CODEC.split([value, len])
    with pytest.raises(EncodeError, match=r"^value\[<Vertex>\] cannot be sent"):
        CODEC.split({Vertex(value): len})
    with pytest.raises(EncodeError, match="repeats its own parts"):
        CODEC.split(doubled(lambda v: frozenset({(v, 1), (v, 2)}), 0))
    with pytest.raises(MismatchError, match=r"^out\[1\] is missing"):
        send_into([value, torch.ones(1)], [value])
    skeleton, _, _ = CODEC.split([value, Rollout(0)])
    monkeypatch.delattr("tests.codec.samples.Rollout")
    with pytest.raises(DecodeError, match=r"^value\[1\] cannot be rebuilt"):
        CODEC.join(skeleton, [])


@pytest.mark.parametrize("shared", [dict.fromkeys(range(5000), 0), "x" * 5000, b"x" * LARGE, {*range(2000)}], ids=type)
def test_what_many_records_point_at_travels_once(shared):
    value = [{"id": index, "shared": shared} for index in range(10_000)]
    skeleton, _, specs = CODEC.split(value)
    assert len(skeleton) + sum(spec.nbytes for spec in specs) < 200_000
    for received in (send(value), send_into(value, value)):
        assert {id(record["shared"]) for record in received} == {id(received[0]["shared"])}
        assert received[-1] == value[-1]
    assert len(flatten(value).leaves) <= 20_000


def test_a_small_plain_value_keeps_its_sharing_too():
    first, second, third = send([row := [], row, []])
    assert first is second is not third


def test_a_shared_container_fills_each_of_its_places_in_out():
    row = {"w": torch.ones(1), "log": [1]}
    out = [{"w": torch.zeros(1)}, {"w": torch.zeros(1)}]
    first, second = send_into([row, row], out)
    assert first["w"] is out[0]["w"] and second["w"] is out[1]["w"]
    assert picture([first, second]) == picture([row, row])


def test_keys_and_pytree_contexts_pair_up_however_they_are_shared():
    key = (1, (2, "k" * 100))
    value = [key, {key: torch.ones(1)}, Keyed(a=torch.ones(1)), Celsius(key)]
    out = [None, {(1, (2, "k" * 100)): torch.zeros(1)}, Keyed(a=torch.zeros(1))]
    assert send_into(value, out)[1][key] is out[1][key]


def test_a_little_sharing_flattens_like_none():
    shared = flatten([[0] * 100] * 100)
    apart = flatten([[0] * 100 for _ in range(100)])
    assert (shared.key, shared.leaves, shared.paths()) == (apart.key, apart.leaves, apart.paths())
    first, second, *_ = shared.rebuild(range(10_000))
    assert (first[0], second[0]) == (0, 100)


def test_the_deepest_value_may_be_shared_at_every_level():
    value = doubled(lambda v: [v, v], torch.ones(1), MAX_DEPTH)
    assert bottom(send(value), tuple, MAX_DEPTH) == 1
    assert bottom(send_into(value, value), tuple, MAX_DEPTH) == 1


def test_equal_values_have_one_canonical_skeleton():
    def make():
        return "long " * int("20"), ((1, 2), [3])

    assert CODEC.split_canonical([make()] * 2)[0] == CODEC.split_canonical([make(), make()])[0]
    assert CODEC.split([make()] * 2)[0] != CODEC.split([make(), make()])[0]
