"""Frames and heads that are damaged on their way."""

import contextlib
import random

import pytest
import torch

import dualplane as dp
from dualplane.codec import Codec, Placement
from dualplane.config import SIZES
from dualplane.context import codec_of
from dualplane.testing._processes import run_ranks
from dualplane.transport.gloo import SharedGlooGroup
from dualplane.values.message import Incoming, Outgoing
from tests.support.failures import assert_blames, caught, results

CODEC = Codec(Placement(torch.device("cpu")))
VALUE = {"step": 3, "x": torch.arange(6.0), "y": [torch.ones(3, dtype=torch.int8), torch.ones(1, dtype=torch.float64)]}


def _flip(place):
    def damage(buffer):
        buffer = buffer.clone()
        buffer[place] ^= 0x40
        return buffer

    return damage


DAMAGES = [*map(_flip, (0, 5, 7, 9, 17, 26, 32, -1)), lambda buffer: buffer[:-1], lambda buffer: buffer[:4]]


def _send_damaged_frames():
    isend, errors = SharedGlooGroup.isend, []
    for damage in DAMAGES:
        with dp.CommContext(shared_memory=False) as ctx:
            ctx.barrier()
            if ctx.rank == 0:
                SharedGlooGroup.isend = lambda self, buffer, *to, damage=damage: isend(self, damage(buffer), *to)
            errors.append(caught(lambda: (ctx.all_gather("some words"), ctx.barrier())))
            SharedGlooGroup.isend = isend
    return errors


def test_a_damaged_frame_between_hosts_is_a_decode_error_on_every_rank():
    for errors in results(run_ranks(_send_damaged_frames, 2)):
        for error in errors:
            assert_blames(error, dp.DecodeError, [0], "rank 1 got damaged bytes from rank 0")


def _receive(head):
    message = Incoming(CODEC, False, head)
    if not message.long_skeleton:
        message.read_specs()
        message.allocate()
        return message.join()


def _heads():
    whole = CODEC.split(VALUE)
    rooms = [(whole, 1000), (whole, len(whole[0])), (whole, 0), (CODEC.split({"a": 1}), 1000)]
    return [Outgoing(CODEC, False, parts, room).header for parts, room in rooms]


@pytest.mark.parametrize("head", _heads(), ids=lambda head: head[:1].decode())
def test_every_truncated_head_is_refused(head):
    _receive(head)
    for length in range(len(head)):
        with pytest.raises(dp.DecodeError):
            _receive(head[:length])


@pytest.mark.parametrize("head", _heads(), ids=lambda head: head[:1].decode())
def test_a_corrupted_head_raises_nothing_but_decode_error(head):
    rng, refused = random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(head)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(head))] = rng.randrange(256)
        try:
            _receive(bytes(damaged))
        except dp.DecodeError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(("room", "elements"), [(1000, 1 << 30), (1000, 1 << 50), (100, 1 << 50)])
def test_a_head_cannot_ask_for_a_huge_allocation(room, elements, monkeypatch):
    skeleton = CODEC.split(torch.ones(1).expand(elements))[0]
    head = Outgoing(CODEC, False, (skeleton, *CODEC.split(torch.ones(50))[1:]), room).header
    monkeypatch.setattr(torch, "empty", lambda *_, **__: pytest.fail("it allocated"))
    with pytest.raises(dp.DecodeError):
        _receive(head)


def _send_a_damaged_head(ctx, verb, size):
    if ctx.rank == 0:
        split = codec_of(ctx).split
        codec_of(ctx).split = lambda value: (split(value)[0][:-2], *split(value)[1:])
    with contextlib.suppress(dp.DecodeError):
        if verb == "broadcast":
            ctx.broadcast([torch.ones(size)])
        else:
            ctx.recv(src=0) if ctx.rank else ctx.send(torch.ones(size), dst=1)
        assert ctx.rank == 0
    try:
        return ctx.barrier()
    except dp.DecodeError:
        return "closed"


@pytest.mark.parametrize(
    ("verb", "size", "then"), [("broadcast", 2, None), ("broadcast", SIZES.ring, "closed"), ("send", SIZES.ring, None)]
)
def test_a_damaged_head_closes_the_context_only_if_tensors_are_already_on_their_way(verb, size, then):
    assert dp.testing.spawn(_send_a_damaged_head, 2, verb, size) == [then, then]
