"""Every listed type arrives equal and of the same type."""

import random
import re
import sys
import threading
import tracemalloc
from collections import OrderedDict, deque
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from dualplane import codec
from dualplane.codec.skeleton import LARGE
from tests.codec.roundtrip import CODEC, assert_walks_agree, picture, send
from tests.codec.samples import SAMPLES, Celsius, Colour, Frozen, Rollout, Settings


@pytest.mark.filterwarnings("error", "ignore:Sparse")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_value_arrives_unchanged(name):
    value = SAMPLES[name]
    before = picture(value)
    assert picture(send(value)) == before
    assert picture(send({"in": [value, (value,)]})) == picture({"in": [value, (value,)]})
    assert_walks_agree([value, (value,), Rollout(value)])
    assert picture(value) == before


def test_a_plain_value_is_bare_msgpack():
    value = {"step": 3, "loss": 0.5, "tags": ["a", None]}
    assert CODEC.split(value) == (msgpack.packb(value), [], [])


def test_enum_members_are_the_receivers_own():
    assert send(Colour.BLUE) is Colour.BLUE


def test_constructors_and_validators_do_not_run_again():
    assert send(Frozen(2)).size == 4
    model = send(Settings(rate=1.0, other=1))
    assert model == Settings(rate=1.0, other=1)
    assert model.model_dump(exclude_unset=True) == {"rate": 0.5, "other": 1}


@pytest.mark.parametrize("size", [LARGE - 1, LARGE, LARGE + 1])
@pytest.mark.parametrize("unit", [b"x", bytearray(b"y"), "z", "\udcff"])
def test_long_text_and_bytes_arrive_as_values_keys_and_members(unit, size):
    data = unit * size
    value = [data] if type(data) is bytearray else [data, {data: 1}, {data}]
    assert_walks_agree(value)
    assert picture(send(value)) == picture(value)


@pytest.mark.parametrize(
    "make", [bytes, bytearray, lambda n: np.zeros(n, ">u2")[::2], lambda n: np.zeros((n // 8, 4), "u2", order="F")]
)
def test_large_buffers_are_viewed_and_not_copied(make):
    value = {"data": make(1 << 24)}
    tracemalloc.start()
    skeleton, _, [spec] = CODEC.split(value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (spec.nbytes, spec.on_device) == (1 << 24, False)
    assert len(skeleton) < 200
    assert peak < 1 << 20


def test_bytes_beyond_four_gigabytes_split():
    size = 2**32 + 1
    skeleton, [tensor], _ = CODEC.split([bytes(size)])  # pages that are never touched
    assert [spec.nbytes for spec in CODEC.specs(skeleton)] == [size] == [tensor.numel()]


def test_arrays_arrive_writable_in_their_order_and_with_memory_of_their_own():
    array = np.asfortranarray(np.arange(6).reshape(2, 3))
    array.flags.writeable = False
    received = send(array)
    assert received.flags.writeable
    assert received.flags.f_contiguous
    assert not np.shares_memory(received, array)


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs numpy 2")
def test_arrays_of_variable_length_strings():
    array = np.array([["a", "long " * 20]], dtype="T")
    assert picture(send(array)) == picture(array)


def test_generators_go_on_where_the_senders_stood():
    python, numpy, pytorch = random.Random(1), np.random.default_rng(1), torch.Generator().manual_seed(1)

    def draw(python, numpy, pytorch):
        return python.random(), numpy.random(), numpy.spawn(1)[0].random(), torch.rand(1, generator=pytorch).item()

    draw(python, numpy, pytorch)
    assert draw(*send((python, numpy, pytorch))) == draw(python, numpy, pytorch)


def test_an_array_or_a_generator_in_two_places_arrives_as_one():
    array, generator = np.arange(3), random.Random(0)
    first, second = send([(array, generator), (array, generator)])
    assert first[0] is second[0]
    assert first[1] is second[1]


def test_equal_sets_have_equal_skeletons():
    assert list({0, 8}) != list({8, 0})
    assert CODEC.split([{0, 8}, {0, 8, None}])[0] == CODEC.split([{8, 0}, {None, 8, 0}])[0]


def test_threads_share_a_codec():
    wrong = []

    def work(number):
        for step in range(300):
            for value in ({"thread": number, "step": step}, (number, torch.full((2,), step))):
                if picture(send(value)) != picture(value):
                    wrong.append(value)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert wrong == []


def test_the_codec_imports_no_package_that_it_only_recognises():
    sources = "".join(path.read_text() for path in Path(codec.__file__).parent.rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", sources, re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"dualplane", "msgpack", "numpy", "torch", "xxhash"}


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**80), 2**80)
    | st.floats()
    | st.complex_numbers()
    | st.text(st.characters(), max_size=4)
    | st.binary(max_size=4)
    | st.decimals(allow_nan=False)
    | st.datetimes()
    | st.timedeltas()
)
KEYS = SCALARS | st.tuples(SCALARS, SCALARS) | st.frozensets(st.integers(), max_size=2)
ARRAYS = hnp.arrays(hnp.scalar_dtypes() | hnp.array_dtypes(max_size=2), hnp.array_shapes(min_dims=0, max_side=3))
VALUES = st.recursive(
    SCALARS | ARRAYS | ARRAYS.map(np.transpose) | st.sampled_from(list(SAMPLES)).map(lambda name: SAMPLES[name]),
    lambda inner: (
        st.lists(inner, max_size=3).flatmap(lambda items: st.sampled_from([items, tuple(items), deque(items)]))
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(OrderedDict)
        | st.builds(Rollout, inner, inner)
        | st.builds(Celsius, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(VALUES)
def test_any_nesting_of_values_arrives_unchanged(value):
    assert picture(send(value)) == picture(value)
    assert_walks_agree(value)
    tree = codec.flatten(value)
    assert picture(tree.rebuild(tree.leaves)) == picture(value)
    assert codec.flatten(send(value)).key == tree.key
