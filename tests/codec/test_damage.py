"""Bad bytes give a DecodeError: no crash, no huge allocation, no import, and no call of anyone's code."""

import copy
import importlib.util
import random
import sys
import tracemalloc
import types

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dualplane import DecodeError
from dualplane.codec.kinds import KINDS
from dualplane.codec.skeleton import pack_skeleton
from tests.codec.damage import (
    OUTS,
    PARTS,
    decode,
    decode_bytes,
    decode_garbled,
    decode_garbled_plain,
    decode_mutant,
    doubled,
    places,
    skeleton_of,
    taken_apart,
)
from tests.codec.roundtrip import CODEC
from tests.codec.samples import SAMPLES, Rollout

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
NO_TENSORS = [[], []]
HUGE_RANGE = [24, None, [0, 2**40, 1], None, None, None]


def node(tag, *fields, name=None, keys=None, children=None):
    return [tag, name, list(fields), keys, children, None]


def flat(item):
    """An item of format 1 in format 2, if what is plain in it is only lists."""
    if type(item) is not list or item[0] == 0:
        return item
    if item[0] == 1:
        return [10, None, *item[1]]
    tag, name, *runs, _ = item
    return [tag, name, *(flat(part) for run in runs for part in (run if type(run) is list else [run] * bool(run)))]


@pytest.mark.parametrize("value", [{"a": [1.5, "text"]}, Rollout(torch.ones(2), {1})])
def test_every_truncation_and_any_trailing_byte_is_noticed(value):
    skeleton, tensors, _ = CODEC.split(value)
    for bad in [skeleton[:size] for size in range(len(skeleton))] + [skeleton + b"\0"]:
        for read in (CODEC.outline, lambda bad: CODEC.join(bad, tensors), lambda bad: CODEC.match(bad, value)):
            with pytest.raises(DecodeError):
                read(bad)


def test_no_flipped_bit_changes_what_a_receiver_allocates():
    skeleton, _, _ = CODEC.split(Rollout(torch.ones(2, 3)))
    for bit in range(8, 8 * len(skeleton)):
        bad = bytearray(skeleton)
        bad[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DecodeError, match=r"checksum|format"):
            CODEC.specs(bytes(bad))


def test_a_missing_tensor_is_noticed():
    with pytest.raises(DecodeError, match="describes 1 tensors, and 0 came"):
        CODEC.join(CODEC.split([torch.ones(1)])[0], [])


@pytest.mark.parametrize(
    "row",
    [
        ["float32", False, 0, -1],
        ["float32", False, 0, 2.0],
        ["float32", False, 0, 2**62],
        ["uint8", False, 0, 0, 2**40, 2**40],
        ["float32", False, 1, 2],
        ["float32", False, 3],
        ["float32", 2, 0],
        ["qint8", False, 0],
        ["load", False, 0],
    ],
)
def test_an_impossible_spec_is_refused(row):
    with pytest.raises(DecodeError):
        CODEC.specs(skeleton_of([[row], [0]], [0, 0]))


BYTES = {"keys": [""], "children": [[0, 0]]}


@pytest.mark.parametrize(
    "tree",
    [
        node(999),
        node(22, HUGE_RANGE),
        node(65, HUGE_RANGE),
        node(54, keys=[""], children=[2**40]),
        node(13, children=2**40),
        node(50, "|O", [1, [1]], False, None, **BYTES),
        node(50, "<f8", [1, [2**40]], False, None, **BYTES),
        node(50, "|O", [1, [2**40]], False, [1, []], keys=[], children=[]),
        node(50, "|V999999999", [1, [1]], False, [1, [0]], keys=[], children=[]),
        node(51, "|O", bytes(8)),
        node(52, "f4,(2,)i4"),
        node(71, 1, [1, []], 2**31, 0),
        node(12, keys=[1, 1], children=[1, 2]),
        node(15, "eval", keys=[""], children=[[1, {}]]),
        node(92, "tests.codec.samples:Batch"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_node_that_would_crash_or_exhaust_the_receiver_is_refused(tree, version):
    skeleton = skeleton_of([[["uint8", False, 0, 8]], [0]], tree if version == 1 else flat(tree), version)
    with pytest.raises(DecodeError) as caught:
        CODEC.join(skeleton, [torch.ones(8, dtype=torch.uint8)])
    assert "MemoryError" not in str(caught.value)


def test_lengths_that_lie_allocate_nothing():
    lists = (b"\xdd" + (100_000).to_bytes(4, "big")) * 500 + bytes(100_000)
    nodes = (b"\xdd" + (50_000).to_bytes(4, "big") + b"\x0a\xc0") * 200 + bytes(50_000)
    tracemalloc.start()
    for bad in (lists, nodes, b"\xdd\xff\xff\xff\xff", b"\xc6\xff\xff\xff\xff", b"\x91" * 100_000):
        for header in (b"", msgpack.packb(NO_TENSORS)):
            with pytest.raises(DecodeError):
                CODEC.join(pack_skeleton(header, bad) if header else bad, [])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.parametrize("extension", [msgpack.ExtType(1, b""), msgpack.ExtType(1, b"x"), msgpack.Timestamp(1)])
def test_msgpack_extensions_never_reach_the_user(extension):
    with pytest.raises(DecodeError):
        CODEC.join(msgpack.packb([extension]), [])


def test_records_cannot_borrow_a_long_head_that_they_do_not_fill():
    head = [43, "types:SimpleNamespace", list(map(str, range(1000)))]
    with pytest.raises(DecodeError, match="does not fit its head"):
        CODEC.outline(skeleton_of([*NO_TENSORS, head], [10, None, *[[5, 0]] * 1000], 2))


def test_too_deep_a_tree_is_refused():
    tree = b"\x96\x0b\xc0\x90\xc0\x91" * 300 + b"\x01" + b"\xc0" * 300
    with pytest.raises(DecodeError, match="levels deep"):
        CODEC.join(pack_skeleton(msgpack.packb(NO_TENSORS), tree, 1), [])


@pytest.mark.parametrize("start", [b"\x93\x0a\xc0", b"\x93\x04\x00", b"\xdc\x00\x03\x04\x00", b"\x92\x0a"])
def test_no_endless_nesting_overflows_the_stack(start):
    with pytest.raises(DecodeError):
        CODEC.join(pack_skeleton(msgpack.packb(NO_TENSORS), start * 300_000 + b"\x01"), [])


def test_a_key_that_references_have_made_too_deep_to_hash_is_refused():
    chain = [[4, serial, [11, None, [3, serial - 1] if serial else 0]] for serial in range(2000)]
    with pytest.raises(DecodeError, match="repeats its own parts"):
        CODEC.join(skeleton_of(NO_TENSORS, [10, None, *chain, [12, None, [3, 1999], 0]], 2), [])


@pytest.mark.timeout(60, method="thread")  # A signal does not end a loop in C.
@pytest.mark.filterwarnings("ignore")
def test_no_place_in_a_tree_makes_a_walk_of_shared_parts_exponential():
    tried = set()
    for (table, tree, tensors), out in zip(copy.deepcopy(PARTS[2]), OUTS[2], strict=True):
        for holder, key, role in roles(tree):
            if role not in tried:
                tried.add(role)
                good = holder[key]
                for tag in (10, 11):
                    holder[key] = doubled(40, tag)
                    decode(skeleton_of(table, tree, 2), tensors, out)
                holder[key] = good
    assert len(tried) > 200


def roles(node, outer=None):
    """Each place in a tree, with what it is to the nearest node that is no list, tuple or dict."""
    for key, child in enumerate(node):
        role = (outer, min(key, 2)) if node[0] in (10, 11, 12) else (node[0], key)
        yield node, key, role
        if type(child) is list:
            yield from roles(child, role if outer is None or node[0] not in (10, 11, 12) else outer)


@pytest.mark.parametrize(("bits", "position"), [(np.random.MT19937, "pos"), (np.random.Philox, "buffer_pos")])
@pytest.mark.parametrize("value", [-5, 2**30, HUGE_RANGE])
def test_a_generator_cannot_point_outside_its_state(bits, position, value):
    table, tree, tensors = taken_apart(bits(0))
    [state] = [h[k] for h, k in places([tree]) if type(h[k]) is list and h[k][:1] == [12] and position in h[k][3]]
    state[4][state[3].index(position)] = value
    with pytest.raises(DecodeError, match=r"outside its state|malformed"):
        CODEC.join(skeleton_of(table, tree), tensors)


@pytest.mark.parametrize("name", ["coo", "uncoalesced", "csr", "csc", "bsr", "bsc", "batched csr"])
def test_sparse_indices_outside_the_shape_are_refused(name):
    table, tree, tensors = taken_apart(SAMPLES[name])
    for indices in tensors[:-1]:
        for position in range(indices.numel()):
            good = indices.view(-1)[position].item()
            for bad in (-1, 5, 2**40):
                indices.view(-1)[position] = bad
                with pytest.raises(DecodeError, match="value cannot be rebuilt"):
                    CODEC.join(skeleton_of(table, tree), tensors)
            indices.view(-1)[position] = good


def test_a_false_claim_to_be_coalesced_is_refused():
    table, tree, tensors = taken_apart(SAMPLES["uncoalesced"])
    tree[2][2] = True
    with pytest.raises(DecodeError, match="coalesced"):
        CODEC.join(skeleton_of(table, tree), tensors)


def test_looking_for_a_class_imports_nothing_and_runs_nothing(tmp_path, monkeypatch):
    calls = []

    class Watchful(type):
        def __getattribute__(cls, name):
            calls.append(name)
            return super().__getattribute__(name)

    class Proxy:
        def __getattribute__(self, name):
            calls.append(name)
            raise AttributeError(name)

    class Plain:
        def __new__(cls, *args):
            calls.append("__new__")

    for name in ("never_loaded", "lazily_loaded"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.util.find_spec("lazily_loaded")
    lazy = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    hooked = types.ModuleType("hooked")
    vars(hooked).update(__getattr__=calls.append, Outer=Watchful("Outer", (), {}), proxy=Proxy(), Plain=Plain)
    hooked.function = lambda *args: calls.append("function")
    names = ["never_loaded:A", "lazily_loaded:A", "proxied:A", "hooked:A", "hooked:Outer.A", "hooked:Outer[int]"]
    names += ["hooked:proxy", "hooked:proxy.A", "hooked:Plain", "hooked:function", "builtins:eval", "hooked:"]
    calls.clear()
    with monkeypatch.context() as patch:
        for name, module in {"lazily_loaded": lazy, "hooked": hooked, "proxied": Proxy()}.items():
            patch.setitem(sys.modules, name, module)
        for kind in (kind for kind in KINDS if kind.accepts):
            for name in names:
                keys, children = ([] if kind.children is dict else None), ([] if kind.children else None)
                tree = node(kind.tag, *[None] * len(kind.fields), name=name, keys=keys, children=children)
                record = skeleton_of([*NO_TENSORS, [kind.tag, name, ["a"]]], [5, 0, 1], 2)
                for skeleton in [skeleton_of(NO_TENSORS, tree), skeleton_of(NO_TENSORS, flat(tree), 2)] + [
                    record
                ] * kind.has_head:
                    with pytest.raises(DecodeError, match=r"no class|not registered|another kind"):
                        CODEC.join(skeleton, [])
    assert calls == []


def test_an_unknown_time_zone_starts_no_search_through_packages(monkeypatch):
    monkeypatch.delitem(sys.modules, "tzdata", raising=False)
    with pytest.raises(DecodeError, match="no time zone 'Mars/Olympus'"):
        CODEC.join(skeleton_of(NO_TENSORS, node(31, "Mars/Olympus")), [])
    assert "tzdata" not in sys.modules


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damage", [decode_mutant, decode_garbled, decode_garbled_plain])
def test_mutated_messages_decode_or_raise_decode_error(damage):
    choices = random.Random(0)
    for _ in range(1000):
        damage(choices.randrange)


@settings(SEEDED, max_examples=200)
@given(st.binary(max_size=40))
def test_arbitrary_bytes_decode_or_raise_decode_error(data):
    decode_bytes(data)
