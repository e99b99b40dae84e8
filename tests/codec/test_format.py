"""Checkpoints keep skeletons for ever, so every release has to open these bytes."""

import base64
import datetime as dt
import io
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import msgpack
import numpy as np
import pytest
import torch

from dualplane import DecodeError
from dualplane.codec import format_of
from dualplane.codec.kinds import BY_TAG, KINDS
from dualplane.elastic.snapshot import Entry, Record, encode, up_to_date
from tests.codec.roundtrip import CODEC, carry, picture
from tests.codec.samples import Celsius, Colour, Keyed, Numbers, Pair, Rollout, noted

VALUE = [
    noted(OrderedDict(w=torch.nn.Parameter(torch.ones(2)), s=torch.eye(2).to_sparse()), _metadata={}),
    {(1, 2**64): {1j}, frozenset(): range(3), "b": [bytearray(b"x"), slice(1)]},
    (Counter(a=1), defaultdict(list), deque([1], 2), PurePosixPath("a"), Decimal("1.5"), UUID(int=1)),
    (dt.datetime(2000, 1, 2, tzinfo=dt.timezone.utc), dt.date(2000, 1, 2)),
    (Colour.RED, Pair(1, 2), Rollout(1), Numbers([1]), Celsius(1), Keyed(a=1)),
    (np.ones(2, "<f4"), np.int16(1), np.dtype(">u2"), np.random.SeedSequence(1)),
    (torch.float16, torch.device("cpu"), torch.Size([1])),
]
FORMAT_1 = base64.b64decode(
    "wQEJj3nwaqPjbh4AAAAAAAAAkpKUp2Zsb2F0MzLCAAKVpWludDY0wgACApQAAQAAlgrAkMCXlg3AkpIBgalfbWV0YWRhdGGAkgGQkaCRlgzAkJKh"
    "d6FzkpY8wJHDkaCRkgAAAJY+wJOjY29vkgGSAgLDkqdpbmRpY2VzpnZhbHVlc5KSAAGSAAIBwMCWDMCQk5YLwJDAkgGWFMCRxAkAAAAAAAAAAAHA"
    "wMDAlhfAkZIBkMDAwKFik5YWwJGWCsCQwJGWFcCSywAAAAAAAAAAyz/wAAAAAAAAwMDAwMDAwJYYwJMAAwHAwMCWCsCQwJKWNsCQkaCRxAF4wJYZ"
    "wJPAAcDAwMDAwJYLwJDAlpYOwJKSAYCSAZCRoJGSAYGhYQHAlg/AkaRsaXN0kaCRkgGAwJYQwJECwJEBwJYawJKtUHVyZVBvc2l4UGF0aKFhwMDA"
    "liDAkaMxLjXAwMCWIcCRxBAAAAAAAAAAAAAAAAAAAAABwMDAwJYLwJDAkpYbwJkAlh7AkpYdwJMAAADAwMDAwMDAzQfQAQIAAAAAwMDAlhzAk80H"
    "0AECwMDAwJYLwJDAlpYiunRlc3RzLmNvZGVjLnNhbXBsZXM6Q29sb3VykaNSRUTAwMCWKLh0ZXN0cy5jb2RlYy5zYW1wbGVzOlBhaXKRkgGAkqRs"
    "ZWZ0pXJpZ2h0kgECwJYpu3Rlc3RzLmNvZGVjLnNhbXBsZXM6Um9sbG91dJKSAYCSAZCSpnJld2FyZKVub3Rlc5IBwMCWKrt0ZXN0cy5jb2RlYy5z"
    "YW1wbGVzOk51bWJlcnOSlhbAkZIBkaRyb290wMDAwJGkcm9vdJGSAZEBwJZQu3Rlc3RzLmNvZGVjLnNhbXBsZXM6Q2Vsc2l1c5CRoJEBwJZRuXRl"
    "c3RzLmNvZGVjLnNhbXBsZXM6S2V5ZWSRkgGRoWHAkQHAwJYLwJDAlJYywJSjPGY0kgGRAsLAkaCRkgADApYzwJKjPGkyxAIBAMDAwJY0wJGjPnUy"
    "wMDAlkfAlAGSAZAEAMDAA8CWC8CQwJOWP8CRp2Zsb2F0MTbAwMCWQMCSo2NwdcDAwMCWQcCRkgGRAcDAwMDA"
)


def test_a_format_1_skeleton_still_opens():
    _, tensors, _ = CODEC.split(VALUE)
    assert picture(CODEC.join(FORMAT_1, carry(tensors, CODEC.specs(FORMAT_1)))) == picture(VALUE)


def test_a_record_of_format_1_is_brought_up_to_date_before_its_digest_is_compared():
    fresh = encode(CODEC, VALUE)
    old = Record.of(Entry("", skeleton=FORMAT_1), fresh.tensors)
    assert old.digest() != up_to_date(CODEC, old).digest() == fresh.digest()


def test_a_format_2_skeleton_is_as_the_docs_say():
    row = [1]
    skeleton, _, _ = CODEC.split([{"a": row}, {"a": row}, Pair(torch.ones(2), {3: (4,)})])
    assert (skeleton[:2], format_of(skeleton)) == (b"\xc1\2", 2)
    table, tree = msgpack.Unpacker(io.BytesIO(skeleton[18:]))
    assert table == [
        [["float32", False, 0, 2]],
        [0],
        [12, None, ["a"]],
        [40, f"{Pair.__module__}:Pair", [*Pair._fields]],
    ]
    dicts = [5, 0, [4, 0, [10, None, 1]]], [5, 0, [3, 0]]
    assert tree == [10, None, *dicts, [5, 1, [0, 0], [12, None, 3, [11, None, 4]]]]


def test_no_two_kinds_have_one_tag():
    assert len(BY_TAG) == len(KINDS)


def test_a_newer_format_is_named():
    with pytest.raises(DecodeError, match="has format 3, and this release of dualplane reads up to format 2"):
        CODEC.specs(FORMAT_1[:1] + b"\3" + FORMAT_1[2:])
