"""What cannot arrive unchanged is an EncodeError with its path and a remedy."""

import dataclasses
import datetime as dt
import threading
from collections import OrderedDict, defaultdict, namedtuple
from fractions import Fraction

import msgpack
import numpy as np
import pytest
import torch

from dualplane import EncodeError
from dualplane.codec import flatten
from dualplane.codec.skeleton import MAX_DEPTH
from tests.codec.roundtrip import CODEC, PICKLING, send, send_into
from tests.codec.samples import Opaque, Rollout, noted


@dataclasses.dataclass
class Stamp(dt.date):
    code: int


class Noon(dt.tzinfo):
    pass


def subclass_of(base, *args):
    return type("Mine", (base,), {})(*args)


UNKNOWN = [
    Opaque(),
    len,
    Rollout,
    Fraction,
    Fraction(1, 2),
    memoryview(b"a"),
    msgpack.Timestamp(1),
    {1: 2}.keys(),
    dt.date.__new__(Stamp, 2020, 1, 1),
    defaultdict(lambda: 1),
    dt.datetime(2020, 1, 1, tzinfo=Noon()),
    np.ma.masked_array([1, 2], [0, 1]),
    np.zeros(1, "i4,O"),
    np.zeros(1, np.dtype("f4", metadata={"unit": "m"})),
    np.rec.array([(1, 2)]),
    *(subclass_of(base) for base in (int, float, str, bytes, list, tuple, dict, set, OrderedDict)),
    subclass_of(dt.date, 2020, 1, 1),
]


@pytest.mark.parametrize("value", UNKNOWN, ids=lambda value: type(value).__name__)
def test_an_unknown_type_is_refused_with_its_path_and_both_remedies(value):
    with pytest.raises(EncodeError, match=r"^value\['cfg'\]\.hook(<inside>)? cannot.*register_type.*allow_pickle=True"):
        CODEC.split({"cfg": noted(Rollout(1), hook=value)})
    with pytest.raises(EncodeError, match=r"^value\['k'\]"):
        CODEC.split({"k": value})


def test_a_msgpack_extension_is_a_namedtuple_like_any_other():
    received = send({"a": msgpack.ExtType(1, b"x")})["a"]
    assert (type(received), received) == (msgpack.ExtType, (1, b"x"))


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ([0, (1, {2: OrderedDict(a=len)})], "value[1][1][2]['a']"),
        ({"a": {len: 1}}, "value['a']<key>"),
        ({(torch.ones(2),): len}, "value[(<float32[2]>,)]"),
        ([{len}], "value[0]<inside>[0]"),
    ],
)
def test_the_path_leads_to_the_culprit(value, path):
    with pytest.raises(EncodeError) as caught:
        CODEC.split(value)
    assert str(caught.value).startswith(f"{path} cannot be sent")


def test_a_class_that_no_other_rank_could_find_is_refused_by_the_sender():
    @dataclasses.dataclass
    class Local:
        x: int

    for value in (Local(1), namedtuple("Nowhere", "x")(1)):
        with pytest.raises(EncodeError, match=r"could not find its class.*top level"):
            CODEC.split(value)


def test_what_pickle_refuses_is_an_encode_error():
    with pytest.raises(EncodeError, match=r"value\[0\] cannot be sent: pickle refused it.*lock"):
        PICKLING.split([Opaque(lock=threading.Lock())])


@pytest.mark.parametrize("walk", [CODEC.split, PICKLING.split, flatten])
def test_a_cycle_is_refused_where_it_closes(walk):
    wide = [(index,) for index in range(100)]
    wide.append({"again": wide})
    with pytest.raises(EncodeError, match=r"^value\[100\]\['again'\] cannot be sent: it contains itself"):
        walk(wide)
    rollout = Rollout(None)
    rollout.notes = rollout
    with pytest.raises(EncodeError, match=r"^value\.notes cannot be sent: it contains itself"):
        walk(rollout)


def nested(wrap, levels, leaf):
    for _ in range(levels):
        leaf = wrap(leaf)
    return leaf


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"k": x}])
def test_the_nesting_limit_is_exact(wrap):
    for leaf in (7, torch.tensor(7)):
        deepest = nested(wrap, MAX_DEPTH, leaf)
        tree = flatten(deepest)
        for same in (send(deepest), send_into(deepest, deepest), tree.rebuild(tree.leaves)):
            assert flatten(same).key == tree.key
            assert 7 in flatten(same).leaves
        assert len(CODEC.leaves(deepest)) == len(tree.paths())
        for walk in (CODEC.split, flatten):
            with pytest.raises(EncodeError, match=f"more than {MAX_DEPTH} levels") as caught:
                walk(wrap(deepest))
            assert len(str(caught.value)) < 300
