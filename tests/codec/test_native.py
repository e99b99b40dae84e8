"""The C extensions give the bytes and the values that Python gives, at every boundary of the format."""

import dataclasses
import gc
import sys
import weakref
from types import SimpleNamespace

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dualplane as dp
from dualplane.codec import pack_plain, skeleton, unpack_plain
from dualplane.codec.kinds.custom import conversions
from dualplane.codec.plain import portable_pack_plain
from tests.codec.roundtrip import CODEC, assert_walks_agree, native, picture, portable, send
from tests.codec.samples import NotedPair, Pair, Rollout, Slotted, noted

NUMBERS = [
    sign * 2**bits + step for bits in (0, 5, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)
]
SIZES = [0, 1, 13, 14, 15, 16, 17, 31, 32, 63, 64, 128, 129, 255, 256, 4092, 4093, 4094, 4096, 65533, 65535, 65536]


@dataclasses.dataclass
class Guarded:
    """Its `__dict__` has a key that a property hides."""

    level: int

    def __setattr__(self, name, value):
        vars(self)[name] = value + 1


Guarded.level = property(lambda self: -vars(self)["level"])


def assert_bare_alike(value):
    packed = pack_plain(value)
    assert packed == portable_pack_plain(value)
    assert packed is None or picture(unpack_plain(packed)) == picture(value)


def test_numbers_of_every_width():
    assert_walks_agree(NUMBERS)
    for number in NUMBERS:
        assert_bare_alike(number)


@pytest.mark.parametrize("size", SIZES)
def test_lengths_of_every_width(size):
    containers = [[None] * size, (1,) * size, dict.fromkeys(range(size)), dict.fromkeys(map(str, range(size)))]
    for value in ["x" * size, "é" * size, "\udcff" * size, b"x" * size, *containers]:
        assert_bare_alike(value)
        assert_walks_agree([value, value, (value,)], look=lambda value: value)


@pytest.mark.parametrize("count", [skeleton.PLAIN_CONTAINERS - 1, skeleton.PLAIN_CONTAINERS])
def test_a_bare_skeleton_has_few_containers_and_levels(count):
    value = [[] for _ in range(count)]
    assert pack_plain(value) == (msgpack.packb(value) if count < skeleton.PLAIN_CONTAINERS else None)
    for other in (value, [[[[1]]]], [[[[[]]]]], {(1,): 2}, [[]] * 2):
        assert_bare_alike(other)


@settings(max_examples=200)
@given(st.data())
def test_any_pattern_of_sharing(data):
    made = [0, "text " * 20, torch.ones(1)]
    wraps = [list, tuple, lambda items: dict(zip("abc", items, strict=False)), lambda items: Rollout(*items[:2])]
    for wrap in data.draw(st.lists(st.sampled_from(wraps), max_size=7)):
        made.append(
            wrap([made[at] for at in data.draw(st.lists(st.integers(0, len(made) - 1), min_size=1, max_size=3))])
        )
    assert_bare_alike(made[-1])
    assert_walks_agree(made[::-1])


def test_records_whose_attributes_are_unusual():
    namespaces = [SimpleNamespace(**dict.fromkeys(map(str, range(count)))) for count in (0, 1, 200)]
    records = [Guarded(1), Slotted(1), NotedPair(1, 2), noted(NotedPair(1, 2), note=3), noted(Rollout(1), extra=[])]
    assert_walks_agree([*namespaces, *records])
    assert send(Guarded(1)).level == -2


def test_tensors_after_the_first_few_of_their_row():
    grid = torch.arange(12.0).view(3, 4)
    rows = [*grid, grid[0], grid[0].view(4, 1), grid[:, 0], grid[1:1], grid[2:2], torch.ones(300), torch.ones(300)]
    others = [torch.ones(4).int(), torch.ones(4).int(), torch.eye(2).to_sparse(), torch._efficientzerotensor(4)]
    assert_walks_agree([rows, others[:3], rows[::-1], grid.detach()])
    assert send([rows, others])[1][3].tolist() == [0] * 4
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(dp.EncodeError, match=r"value\[1\] cannot be sent: its storage has been freed"):
        CODEC.split([rows, freed])


def test_dicts_that_all_differ_in_their_keys():
    assert_walks_agree([[{str(index): index} for index in range(1100)], Pair(1, 2), Rollout(3), {"0": 4}])


def test_a_registered_tuple_goes_through_its_conversion(monkeypatch):
    monkeypatch.setitem(conversions, tuple, (list, lambda items: ("converted", *items)))
    assert send([(1,)]) == [("converted", 1)]


@pytest.mark.parametrize(
    "make", [lambda item: [item, [1], [2]], lambda item: {"a": item, "b": [1]}, lambda item: {1: item, 2: [1]}]
)
def test_a_value_that_changes_while_it_is_written_does_no_harm(make, monkeypatch):
    monkeypatch.setitem(conversions, Slotted, (lambda _: value.clear(), Slotted))
    value = make(Slotted(1))
    assert type(send(value)) is type(value)


@pytest.mark.parametrize("walks", [native, portable])
def test_nothing_outlives_a_call_until_the_collector_runs(walks):
    tensor = torch.ones(1)
    text = "text " * int("20")
    references = sys.getrefcount(text)
    gc.disable()
    try:
        with walks():
            received = send([Rollout(tensor, text), Guarded(1), {text: tensor, 1: text}, (text,)])
        alive = [weakref.ref(tensor), weakref.ref(received[0]), weakref.ref(received[0].reward)]
        del tensor, received
        assert [each() for each in alive] == [None] * 3
        assert sys.getrefcount(text) == references
    finally:
        gc.enable()


def test_a_damaged_bare_skeleton_is_a_decode_error():
    for bad in (b"", b"\x92\x01", b"\x01\x01", b"\xa1\xff", b"\x81\x90\x01", CODEC.split((1,))[0]):
        with pytest.raises(dp.DecodeError):
            unpack_plain(bad)
