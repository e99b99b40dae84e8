"""send and recv of GPU tensors: on NCCL with tag 0, and through the mailbox otherwise."""

import pytest
import torch
import torch.distributed as dist

from tests.support.backend import group_on, job
from tests.support.failures import results
from tests.support.gpu import keep_busy, no_host_wait, own_gpu
from tests.support.setups import on
from tests.support.tensors import bits_of, laid_out, sample

pytestmark = pytest.mark.gpu


def _pass_round_a_ring(rank, has_connected):
    device = own_gpu()
    if has_connected:
        dist.all_reduce(torch.ones(1, device=device))
    ahead, behind = (rank + 1) % 3, (rank - 1) % 3
    kinds = [(torch.float32, "contiguous"), (torch.int16, "strided"), (torch.complex64, "transposed conj")]
    for dtype, layout in kinds:
        own = laid_out(sample(dtype, (3, 5), rank), layout, device)
        got = laid_out(sample(dtype, (3, 5), 9), layout if rank else "contiguous", device)
        ops = [dist.P2POp(dist.irecv, got, behind), dist.P2POp(dist.isend, own, ahead)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert bits_of(got) == bits_of(sample(dtype, (3, 5), behind))
    return behind


@pytest.mark.parametrize("has_connected", [False, True])
def test_a_batch_passes_any_tensor_round_a_ring(has_connected):
    assert results(job(_pass_round_a_ring, 3, has_connected)) == [2, 0, 1]


def _send_between_two_of_three(rank):
    """Rank 1 never makes a call on a GPU tensor. Rank 0 batches what rank 2 does not."""
    device = own_gpu()
    x, y = (torch.full((4,), float(rank), device=device) for _ in range(2))
    if rank == 0:
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 2), dist.P2POp(dist.irecv, y, 2)]):
            work.wait()
    elif rank == 2:
        assert dist.recv(y, 0) == 0
        dist.send(x + y, 0)
    dist.barrier()
    return y[0].item()


def test_a_pair_needs_no_other_rank_and_one_end_may_batch():
    assert results(job(_send_between_two_of_three, 3)) == [2, 1, 0]


def _send_ahead(ctx):
    group = group_on(ctx)
    x = torch.zeros(3, device=ctx.device)
    move = dist.recv if ctx.rank else dist.send
    move(x, 1 - ctx.rank, group)
    torch.cuda.synchronize()
    if ctx.rank == 0:
        ctx.recv(src=1)
        keep_busy(0.1)
    with no_host_wait():
        move(x.fill_(5 - ctx.rank), 1 - ctx.rank, group)
    if ctx.rank == 1:
        ctx.send("launched", dst=0)
    return x.tolist()


@on("nccl-2")
def test_a_recv_returns_before_its_send_is_made(ranks):
    assert ranks(_send_ahead) == [[5, 5, 5]] * 2


def _use_tags(ctx):
    group = group_on(ctx)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [torch.zeros(2, 2, device=ctx.device).T for _ in range(3)]
        on_cpu = torch.full((1,), 8.0 * (ctx.rank == 0))
        keep_busy(0.1)
        if ctx.rank == 0:
            works = [dist.isend(tensor.fill_(tag + 1), 1, group, tag) for tag, tensor in enumerate(tensors)]
            works.append(dist.isend(on_cpu, 1, group))
        else:
            works = [
                dist.irecv(tensors[0], 0, group),
                dist.irecv(on_cpu, 0, group),
                dist.irecv(tensors[1], 0, group, 1),
            ]
            assert dist.recv(tensors[2], None, group, 2) == 0
        for work in works:
            work.wait()
        return [tensor.sum().item() for tensor in (*tensors, on_cpu)]


@on("nccl-2")
def test_tags_and_cpu_messages_keep_apart(ranks):
    assert ranks(_use_tags) == [[4, 8, 12, 8]] * 2


def _serve_a_rank_without_a_gpu(rank):
    device = own_gpu()
    x = torch.full((3,), rank + 1.0, device=device if rank == 0 else "cpu")
    for _ in range(2):
        dist.all_reduce(x)
        for sender in range(2):
            (dist.send if rank == sender else dist.recv)(x.add_(rank == sender), 1 - rank)
    return x.tolist()


def test_until_they_have_used_nccl_one_ranks_tensors_may_be_on_the_cpu():
    assert results(job(_serve_a_rank_without_a_gpu, 2)) == [[12, 12, 12]] * 2
