"""send and recv on the backend: tags, any source, batches, and the mistakes that would hang."""

import gc
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import dualplane as dp
from tests.support.backend import group_on, job, next_line
from tests.support.failures import assert_blames, both_transports_at_once, caught, results, until
from tests.support.setups import on
from tests.support.tensors import DTYPES, LAYOUTS, bits_of, laid_out, sample

everywhere = on("shm-2", "shm-3", "gloo-2", "two-hosts")


def _exchange_at_random(ctx, seed):
    """Messages of one sender and tag keep their order. All else is posted in any order."""
    draw = random.Random(seed)
    messages = [
        (*draw.sample(range(ctx.world_size), 2), draw.randrange(3), draw.choice([0, 1, 50, 9000])) for _ in range(60)
    ]
    outcomes = []
    for group in (group_on(ctx), ctx.control_group):
        mine = [(number, message) for number, message in enumerate(messages) if ctx.rank in message[:2]]
        mine.sort(key=lambda each: random.Random(f"{ctx.rank} {each[1][:3]}").random())
        buffers = {number: torch.full((length,), number * (src == ctx.rank)) for number, (src, _, _, length) in mine}
        works = [
            dist.isend(buffers[number], dst, group, tag)
            if src == ctx.rank
            else dist.irecv(buffers[number], src, group, tag)
            for number, (src, dst, tag, _) in mine
        ]
        for work in works:
            work.wait()
        outcomes.append({number: buffer.unique().tolist() for number, buffer in buffers.items()})
    assert outcomes[0] == outcomes[1]
    assert all(values in ([], [number]) for number, values in outcomes[0].items())


@everywhere
@pytest.mark.parametrize("seed", range(2))
def test_random_messages_arrive_as_on_gloo(ranks, seed):
    ranks(_exchange_at_random, seed)


def _pass_round_a_ring(ctx):
    group = group_on(ctx)
    ahead = (ctx.rank + 1) % ctx.world_size
    behind = (ctx.rank - 1) % ctx.world_size
    for index, dtype in enumerate(DTYPES):
        layout = LAYOUTS[index % len(LAYOUTS)]
        sent = laid_out(sample(dtype, (7, 20), ctx.rank, layout), layout, "cpu")
        buffer = laid_out(sample(dtype, (20, 7), 99), "transposed conj", "cpu")
        batch = [dist.P2POp(dist.isend, sent, ahead, group), dist.P2POp(dist.irecv, buffer, behind, group)]
        works = dist.batch_isend_irecv(batch)
        assert [work.wait() for work in works] == [True, True]
        assert bits_of(buffer) == bits_of(sample(dtype, (7, 20), behind, layout)), dtype


@on("alone", "shm-3", "gloo-2")
def test_a_batch_carries_every_dtype_and_layout(ranks):
    ranks(_pass_round_a_ring)


def _receive_a_later_tag_first(ctx):
    group = group_on(ctx)
    tensors = [torch.full((length,), ctx.rank * length) for length in (3, 3000, 4)]
    if ctx.rank == 1:
        for tag, tensor in enumerate(tensors):
            dist.send(tensor, 0, group, tag)
    elif ctx.rank == 0:
        for tag in (2, 0, 1):
            dist.recv(tensors[tag], 1, group, tag)
    return [tensor.unique().item() for tensor in tensors]


@everywhere
def test_a_message_does_not_hold_up_those_with_other_tags(ranks):
    assert ranks(_receive_a_later_tag_first)[0] == [3, 3000, 4]


def _serve_whoever_comes(rank):
    """The workers leave as they finish, and one never sends."""
    group = dist.new_group([1, 2, 3, 4])
    request = torch.tensor([rank])
    if rank in (2, 3):
        for _ in range(rank):
            dist.send(request, 1, group, tag=5)
            time.sleep(0.4 * (rank - 2))
    if rank != 1:
        return None
    served = [(dist.recv(request, group=group, tag=5), request.item()) for _ in range(5)]
    return sorted(served), caught(dist.recv, request, group=group)


@both_transports_at_once
def test_recv_from_any_source_gives_the_global_rank_until_all_have_left(shared_memory):
    served, error = results(job(_serve_whoever_comes, 5, shared_memory=shared_memory))[1]
    assert served == [(2, 2)] * 2 + [(3, 3)] * 3
    assert isinstance(error, dp.PeerLostError)


def _post_long_before(rank):
    tensor = torch.tensor([rank])
    never = dist.irecv(torch.zeros(1), 1 - rank, tag=9)
    work = dist.irecv(tensor, 1) if rank == 0 else None
    time.sleep(2.5)
    if work is None:
        dist.send(tensor, 0)
    else:
        until(work.is_completed)
    return tensor.item(), never.is_completed() and rank == 1


@both_transports_at_once
def test_a_receive_that_nobody_waits_for_does_not_time_out(shared_memory):
    assert results(job(_post_long_before, 2, timeout=2, shared_memory=shared_memory)) == [(1, False)] * 2


def _send_another_size(ctx):
    group = group_on(ctx)
    tensor = torch.full((3 + ctx.rank,), ctx.rank)
    line = next_line()
    error = caught(dist.recv if ctx.rank else dist.send, tensor, 1 - ctx.rank, group)
    assert_blames(error, dp.MismatchError, [1], "rank 0 sends 3 x int64", "receives 4 x int64")
    assert tensor.tolist() == [ctx.rank] * len(tensor)
    (dist.recv if ctx.rank else dist.send)(tensor[:2], 1 - ctx.rank, group)
    return tensor.tolist(), line


@on("shm-2", "gloo-2")
def test_a_buffer_of_another_size_raises_on_both_ranks_which_go_on(ranks):
    assert ranks(_send_another_size)[1][0] == [0, 0, 1, 1]


def _fail_and_forget(ctx):
    call = dist.send if ctx.rank else dist.recv
    memory = np.zeros(2 + ctx.rank)
    watched = weakref.ref(memory)
    caught(call, torch.from_numpy(memory), 1 - ctx.rank, group_on(ctx))
    del memory
    caught(call, torch.zeros(2 + ctx.rank), 1 - ctx.rank, group_on(ctx))
    until(lambda: gc.collect() >= 0 and watched() is None, 10)  # the background thread may not have let go yet


@on("shm-2")
def test_a_message_that_has_failed_lets_go_of_its_tensor(ranks):
    ranks(_fail_and_forget)


def _send_with_other_integers(ctx):
    tensor = torch.tensor([ctx.rank])
    for whole in (np.int64, torch.tensor):
        call = group_on(ctx).send if ctx.rank else group_on(ctx).recv
        call([tensor], whole(1 - ctx.rank), whole(7)).wait()
    return tensor.item()


@on("shm-2")
def test_ranks_and_tags_may_be_of_any_integer_type(ranks):
    assert ranks(_send_with_other_integers) == [1, 1]


def _wait_for_each_other(rank):
    tensor = torch.zeros(1)
    errors = [caught(call, tensor, 1 - rank) for call in (dist.send, dist.recv)]
    errors.append(caught(dist.recv, tensor, 0) if rank else caught(dist.barrier))
    tensor += rank
    (dist.send if rank else dist.recv)(tensor, 1 - rank)
    dist.all_reduce(tensor)
    return errors, tensor.item()


@both_transports_at_once
def test_a_deadlock_raises_long_before_the_timeout(shared_memory):
    for (sends, recvs, mixed), total in results(job(_wait_for_each_other, 2, timeout=600, shared_memory=shared_memory)):
        assert_blames(sends, dp.MismatchError, [0, 1], "wait for each other", "send(dst=1)", "isend")
        assert_blames(recvs, dp.MismatchError, [0, 1], "wait for each other", "recv(src=1)")
        assert_blames(mixed, dp.MismatchError, [0, 1], "barrier()", "recv(src=0)")
        assert total == 2


def _leave_a_send_behind(rank):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    work = dist.isend(torch.ones(1), 1 - rank)
    dist.destroy_process_group()
    return caught(work.wait)


def test_sends_that_nobody_receives_do_not_hold_up_the_end():
    for error in results(job(_leave_a_send_behind, 2, timeout=600)):
        assert isinstance(error, dp.MismatchError | dp.PeerLostError)


def _receive_late_on_a_thread(rank):
    tensor = torch.tensor([rank])
    late = threading.Timer(1, dist.recv, (tensor, 1))
    if rank == 0:
        late.start()
    else:
        dist.send(tensor, 0)
    dist.barrier()
    if rank == 0:
        late.join()
    return tensor.item()


def test_what_another_thread_may_yet_do_is_no_deadlock():
    assert results(job(_receive_late_on_a_thread, 2)) == [1, 1]


def _send_from_a_callback(rank):
    group = dist.new_group([0, 2])
    tensor = torch.tensor([rank])
    if rank == 0:
        dist.all_reduce(tensor, group=group, async_op=True).get_future().then(lambda _: dist.send(tensor, 1))
        dist.recv(torch.tensor([0]), 1)
    elif rank == 1:
        dist.recv(tensor, 0)
        dist.send(tensor, 0)
    else:
        time.sleep(1)
        dist.all_reduce(tensor, group=group)
    return tensor.item()


def test_nor_is_what_a_callback_may_yet_do():
    assert results(job(_send_from_a_callback, 3)) == [2, 2, 2]
