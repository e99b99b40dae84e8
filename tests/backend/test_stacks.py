"""torch's distributed stacks give on the backend what they give on gloo."""

import importlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from tests.backend import stacks
from tests.support.setups import Pool, Setup


class OnBackend(Setup):
    """Ranks whose default group is the backend's."""

    def prepare(self):
        options = super().prepare()
        importlib.import_module("dualplane.backend")
        dist.init_process_group("dualplane")
        return options


@pytest.fixture(scope="module")
def jobs():
    """By size: warm ranks on the backend, and on gloo."""
    jobs = {
        2: (Pool(OnBackend("aa", tiny=False)), Pool(Setup("aa"))),
        4: (Pool(OnBackend("abab")), Pool(Setup("aaaa"))),
    }
    yield jobs
    for pair in jobs.values():
        for pool in pair:
            pool.close()


def as_arrays(ctx, program, *args):
    def as_array(tensor):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return whole.detach().clone().numpy()

    return tree_map_only(torch.Tensor, as_array, program(*args))


def assert_like_gloo(pair, program, *args, tolerance=1e-5):
    """Two numbers have one sum, and more have one for each order."""
    ours, gloos = (pool(as_arrays, program, *args) for pool in pair)
    tolerance = 0 if len(ours) == 2 else tolerance
    torch.testing.assert_close(ours, gloos, rtol=tolerance, atol=tolerance)


PROGRAMS = [
    stacks.ddp_options,
    stacks.ddp_buffers_and_unused_parameters,
    stacks.ddp_no_sync,
    stacks.ddp_uneven_inputs,
    stacks.ddp_sparse_embedding,
    stacks.ddp_hooks,
    stacks.ddp_power_sgd,
    pytest.param(stacks.ddp_quantization, marks=pytest.mark.skipif(torch.__version__ < "2.15", reason="fails on gloo")),
    stacks.ddp_zero,
    stacks.fsdp,
    stacks.fsdp_mixed_precision,
    stacks.hsdp_with_clipping,
    stacks.meshes,
    stacks.redistributions,
    stacks.tensor_parallel,
    stacks.fsdp_over_tensor_parallel,
    stacks.under_the_profiler_and_comm_debug_mode,
    stacks.functional,
    stacks.functional_in_place,
    stacks.functional_where_present,
    stacks.functional_wait_for_a_plain_call,
    stacks.functional_autograd,
    stacks.nn_functional,
]
sizes = pytest.mark.parametrize("size", [2, 4])


@sizes
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_stock_program_gives_gloos_results(jobs, size, program):
    assert_like_gloo(jobs[size], program)


@sizes
def test_hooks_that_round_to_half_precision(jobs, size):
    assert_like_gloo(jobs[size], stacks.ddp_rounding_hooks, tolerance=1e-3)


@sizes
@pytest.mark.parametrize("schedule", [("ScheduleGPipe",), ("Schedule1F1B",), ("ScheduleInterleaved1F1B", 2)], ids=str)
def test_pipeline_schedules(jobs, size, schedule):
    assert_like_gloo(jobs[size], stacks.pipeline, *schedule, tolerance=0)


@pytest.mark.long
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    "program", [stacks.ddp_compiled, stacks.tensor_parallel_compiled, stacks.functional, stacks.traced_calls]
)
def test_compiled_programs(jobs, program, compiler):
    assert_like_gloo(jobs[2], program, compiler)


@pytest.mark.parametrize("is_async", [False, True], ids=["save", "async_save"])
def test_a_distributed_checkpoint_loads_at_another_size(jobs, tmp_path, is_async):
    saved, *_ = jobs[4][0](as_arrays, stacks.save_checkpoint, tmp_path / "step", is_async)
    for pool in jobs[2]:
        loaded = pool(as_arrays, stacks.load_checkpoint, tmp_path / "step")
        torch.testing.assert_close(loaded, [saved] * 2, rtol=0, atol=0)
