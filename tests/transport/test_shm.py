"""The native core's ring: frames of any length, damaged memory, and its C on threads under a race detector."""

import os
import platform
import random
import subprocess
from pathlib import Path

import pytest
import torch

import dualplane as dp
from dualplane._native import core
from dualplane.config import SIZES
from dualplane.context import communicator_of
from tests.support.setups import on

NATIVE = Path(__file__).parents[2] / "src/dualplane/_native"
CAPACITY = 1024


def exchanges_long_frames(ctx):
    """Each is longer than a ring, or just as long as a part, while its reader has as much to say."""
    transport = communicator_of(ctx).router.one_host
    lengths = [0, 1, 40, 41, transport._longest - 1, transport._longest, 2 * transport._longest, 3 * SIZES.ring]
    peers = [peer for peer in range(ctx.world_size) if peer != ctx.rank]

    def frame(turn, src, dst):
        draw = random.Random(f"{turn} {src} {dst}")
        return draw.randbytes(draw.choice(lengths))

    ctx.barrier()
    for turn in range(100):
        received = transport.exchange({peer: frame(turn, ctx.rank, peer) for peer in peers})
        assert received == {peer: frame(turn, peer, ctx.rank) for peer in peers}


@on("shm-pair", "shm-3")
def test_ranks_exchange_frames_of_any_length_at_once(ranks):
    ranks(exchanges_long_frames)


class Blocked(Exception):
    pass


def raise_blocked(member, has_progressed):
    raise Blocked


def raise_damaged(member):
    raise dp.DecodeError


def make_pair():
    regions = tuple(torch.zeros(core.region_bytes(2, CAPACITY) + 4096, dtype=torch.uint8) for _ in range(2))
    regions = tuple(region[-region.data_ptr() % 4096 :] for region in regions)
    return regions, *(core.Ring(regions, member, CAPACITY, 256, raise_blocked, raise_damaged) for member in range(2))


def test_a_writer_waits_for_room_in_the_buffer_and_in_the_queue():
    for frame, fitting in [(bytes(256), 4), (b"short", 128)]:
        _, writer, reader = make_pair()
        for _ in range(fitting):
            writer.send(1, frame)
        with pytest.raises(Blocked):
            writer.send(1, frame)
        assert reader.recv(0) == frame
        writer.send(1, frame)


def test_a_damaged_header_never_leads_outside_the_ring():
    draw = random.Random(0)
    refused = 0
    for _ in range(500):
        regions, writer, reader = make_pair()
        writer.send(1, bytes(draw.choice([8, 200])))
        header = int(regions[0].nonzero()[0])
        for _ in range(draw.randint(1, 3)):
            regions[0][header + draw.randrange(5, 16)] = draw.randrange(256)  # its kind, length and offset
        try:
            assert len(reader.recv(0)) <= CAPACITY
        except dp.DecodeError:
            refused += 1
    assert refused > 400


def test_a_chunk_of_another_length_or_a_frame_is_not_taken_for_the_one_that_is_due():
    _, writer, reader = make_pair()
    writer.reserve(64)
    writer.post(1, 64)
    writer.send(1, bytes(64))
    for take in (lambda: reader.peek(0, 128), lambda: reader.recv(0)):
        with pytest.raises(dp.DecodeError):
            take()
    reader.release(0)
    with pytest.raises(dp.DecodeError):
        reader.peek(0, 64)


@pytest.mark.long
def test_threads_that_share_a_ring_have_no_data_race(tmp_path):
    """ThreadSanitizer goes by C11's ordering and not by this processor's, so this speaks for arm64 too."""
    sources = [
        Path(__file__).with_name("ring_threads.c"),
        *(NATIVE / f"{name}.c" for name in ("ring", "streams", "kernels")),
    ]
    program = tmp_path / "ring_threads"
    flags = ["-std=gnu11", "-O1", "-g", "-fsanitize=thread", "-Wall", "-Werror", "-Wno-tsan", f"-I{NATIVE}"]
    subprocess.run(["gcc", *flags, *sources, "-o", program], check=True)
    for members in (2, 3, 5):
        # The sanitizer's fixed addresses can collide with randomized ones.
        command = ["setarch", platform.machine(), "--addr-no-randomize", program, str(members)]
        subprocess.run(
            command, env={"PATH": os.environ["PATH"], "TSAN_OPTIONS": "halt_on_error=1"}, check=True, timeout=60
        )
