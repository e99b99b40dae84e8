"""Which way a group's GPU tensors take, and torch's own parallelisms on it."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dualplane.testing._processes import run_ranks
from tests.support.backend import job
from tests.support.failures import logged, my_rank, results
from tests.support.gpu import c10d, keep_busy, nccl, own_gpu
from tests.support.setups import simulated
from tests.support.stock_programs import PROGRAMS

pytestmark = pytest.mark.gpu


def _drop_in(**how):
    from dualplane.backend import drop_in

    drop_in.install()
    dist.init_process_group("nccl", **how)


def _wrap_odd_buffers(device):
    model = nn.Linear(2, 2)
    model.register_buffer("phases", torch.full((2,), 1j * (my_rank() + 1)), persistent=False)
    model.register_buffer("mask", torch.tensor([my_rank() == 0, my_rank() != 0]))
    wrapped = nn.parallel.DistributedDataParallel(model.to(device))
    wrapped(torch.full((2,), my_rank() + 1.0, device=device)).sum().backward()
    assert (model.phases.tolist(), model.mask.tolist()) == ([1j, 1j], [True, False])
    assert model.weight.grad.unique().tolist() == [1.5]


def _broadcast_sizes_and_objects(device):
    dist.broadcast(size := torch.tensor([7 - my_rank()]), 0)
    dist.broadcast_object_list(state := [{"rank": my_rank()}], 1, device=device)
    dist.all_gather_object(ranks := [None, None], my_rank())
    assert (size.item(), state, ranks) == (7, [{"rank": 1}], [0, 1])


def _run_stock_programs(names_its_device):
    device = own_gpu()
    _drop_in(device_id=device if names_its_device else None)
    for program in (*PROGRAMS, _wrap_odd_buffers, _broadcast_sizes_and_objects):
        program(device)
    dist.barrier()
    dist.destroy_process_group()
    return "done"


@pytest.mark.parametrize("names_its_device", [False, True])
def test_stock_programs_that_ask_for_nccl_run_unchanged(names_its_device):
    assert results(run_ranks(_run_stock_programs, 2, names_its_device)) == ["done"] * 2


def _connect_with_options():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    _drop_in(device_id=own_gpu(), pg_options=options)
    [backend] = c10d._backends.values()
    used = backend.options
    return backend.members is not None, used.is_high_priority_stream, used.config.max_ctas, used.config.blocking


@simulated("it looks at the communicator")
def test_a_device_id_connects_at_once_and_pg_options_hold():
    assert results(run_ranks(_connect_with_options, 2)) == [(True, True, 4, 0)] * 2


def _split_with_options():
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 4
    _drop_in(device_id=(device := own_gpu()), pg_options=options)
    group = dist.split_group(split_ranks=[[0, 1]])
    dist.all_reduce(total := torch.ones(1, device=device), group=group)
    return total.item(), [backend.options.config.max_ctas for backend in c10d._backends.values()]


@simulated("it looks at the communicators")
def test_a_split_group_keeps_its_parents_pg_options():
    assert results(run_ranks(_split_with_options, 2)) == [(2, [4, 4])] * 2


def _raise_the_timeout(rank):
    dist.group.WORLD.set_timeout(timedelta(minutes=2))
    dist.all_reduce(torch.ones(1, device=own_gpu()))
    [backend] = c10d._backends.values()
    limits = [backend.options._timeout]
    dist.group.WORLD.barrier(timeout=timedelta(hours=1)).wait()
    return [limit.total_seconds() for limit in (*limits, backend.options._timeout)]


@simulated("it looks at the communicator")
def test_the_watchdog_outlasts_a_timeout_that_is_raised_later():
    assert results(job(_raise_the_timeout, 1)) == [[130, 3610]]


def _wait_in_a_barrier():
    _drop_in()
    dist.all_reduce(torch.ones(1))
    dist.barrier()
    has_touched_cuda = torch.cuda.is_initialized()
    own_gpu()
    keep_busy(0.3)
    end = torch.cuda.current_stream().record_event()
    dist.barrier()
    return has_touched_cuda, end.query()


def test_cpu_calls_leave_cuda_alone_and_a_barrier_waits_for_the_stream():
    assert results(run_ranks(_wait_in_a_barrier, 2)) == [(False, True)] * 2


def _share_a_gpu(rank):
    os.environ.pop("NCCL_HOSTID", None)
    x, y = (torch.full((2,), rank + 1.0, device="cuda:0") for _ in range(2))
    for work in [dist.isend(x, (rank + 1) % 3), dist.irecv(y, (rank - 1) % 3)]:
        work.wait()
    with logged() as messages:
        dist.all_reduce(x, async_op=True).wait()
    return x.tolist(), y.tolist(), ["share one" in message for message in messages], nccl.launches


def test_ranks_that_share_a_gpu_go_through_the_cpu():
    expected = [([6, 6], [behind, behind], [True] * (behind == 3), []) for behind in (3, 1, 2)]
    assert results(job(_share_a_gpu, 3)) == expected
