"""Copies between the host and the device, of views whose sign is only a bit."""

import itertools

import torch

from dualplane.context import codec_of
from dualplane.elastic.snapshot import CommitPart, Record, raw_bytes
from dualplane.memory.chunks import copy_tensor, cut, host_bytes
from tests.support.setups import on
from tests.support.tensors import assert_same, bits_of, laid_out

SIGNED = ["contiguous", "conj", "neg", "transposed conj", "strided neg"]


def keeps_signs(ctx, factor):
    values = torch.arange(1.0, 13).view(3, 4) * factor
    for (here, there), layout, other in itertools.product([(ctx.device, "cpu"), ("cpu", ctx.device)], SIGNED, SIGNED):
        source, targets = laid_out(values, layout, here), [laid_out(values * 3, other, there) for _ in range(2)]
        copy_tensor(source, targets[0])
        for read, written in zip(cut([source], 16, 16, 40), cut(targets[1:], 16, 16, 40), strict=True):
            read.pack(buffer := host_bytes(read.nbytes))
            written.unpack(buffer)
        assert_same(targets, [values.to(there)] * 2, f"{layout} on {here} into {other}")

    for layout in SIGNED:
        _, tensors, specs = codec_of(ctx).split(laid_out(values, layout, ctx.device))
        assert_same(CommitPart(None, 0, [Record(None, specs, tensors)]).private_copy().tensors, [values])
        assert raw_bytes(tensors[0]) == bits_of(values)


@on("nccl-1")
def test_conj_and_neg_views_keep_their_sign_between_devices(ranks):
    ranks(keeps_signs, 1 + 2j)
    ranks(keeps_signs, 1.0)
