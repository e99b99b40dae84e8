"""What a stock script sees when a rank fails inside one of torch's stacks, and when none does."""

import datetime
import importlib
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import powerSGD_hook
from torch.distributed.algorithms.join import Join

import dualplane as dp
from dualplane.testing._processes import run_ranks
from tests.backend import stacks
from tests.support.backend import job
from tests.support.failures import assert_blames, caught, die, parametrize_at_once, results, until
from tests.support.torchrun import ROOT, Job, free_port


def ddp_backward():
    model = stacks.ddp()
    return lambda: model(stacks.batch()).sum().backward()


def ddp_backward_with_power_sgd():
    model = stacks.ddp()
    model.register_comm_hook(stacks.power_sgd_state(), powerSGD_hook)
    stacks.train(model)
    return lambda: model(stacks.batch()).sum().backward()


def ddp_with_a_static_graph():
    model = stacks.ddp(static_graph=True)
    return lambda: model(stacks.batch()).sum().backward()


def ddp_backward_under_join():
    model = stacks.ddp()
    Join([model], divide_by_initial_world_size=False)
    return lambda: model(stacks.batch()).sum().backward()


def fsdp_forward():
    model = stacks.sharded(stacks.mlp(), stacks.line_mesh())
    return lambda: model(stacks.batch())


def fsdp_backward():
    loss = stacks.sharded(stacks.mlp(), stacks.line_mesh())(stacks.batch()).sum()
    return lambda: loss.backward()


def functional():
    return lambda: funcol.all_reduce(stacks.batch(), "sum", dist.group.WORLD) + 1


def fail_in(prepare, fault, flag):
    """Rank 1 fails while rank 0 takes the step. Returns the error, and the step's line."""
    importlib.import_module("dualplane.backend")
    dist.init_process_group("dualplane")
    step = prepare()
    dist.barrier()
    if fault == "stall":
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
    if dist.get_rank() == 0:
        try:
            return caught(step), f"{os.path.basename(__file__)}:{step.__code__.co_firstlineno}"
        finally:
            flag.touch()
    if fault == "death":
        die()
    if fault == "mismatch":
        caught(dist.broadcast, torch.ones(7), 0)
    until(flag.exists)


@pytest.mark.parametrize(
    "prepare",
    [
        ddp_backward,
        fsdp_backward,
        functional,
        pytest.param(ddp_backward_with_power_sgd, marks=pytest.mark.long),
        pytest.param(ddp_backward_under_join, marks=pytest.mark.long),
        pytest.param(fsdp_forward, marks=pytest.mark.long),
    ],
)
def test_a_fault_names_the_rank_and_the_users_line(prepare, tmp_path):
    kinds = {"mismatch": dp.MismatchError, "death": dp.PeerLostError, "stall": dp.CommTimeoutError}

    @parametrize_at_once("fault", kinds)
    def check(fault):
        [(error, line)] = results(run_ranks(fail_in, 2, prepare, fault, tmp_path / fault)[:1])
        assert type(error) is kinds[fault], error
        assert 1 in error.ranks
        assert "rank 1" in str(error)
        assert line in str(error)

    check()


def test_a_death_in_a_static_graphs_first_backward_keeps_its_type(tmp_path):
    [(error, line)] = results(run_ranks(fail_in, 2, ddp_with_a_static_graph, "death", tmp_path / "flag")[:1])
    assert_blames(error, dp.PeerLostError, [1], line)


def disagree_in_compiled_code(rank, compiler):
    call = torch.compile(lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD), backend=compiler)
    return str(caught(call, torch.ones(2 + rank)))


@pytest.mark.long
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_an_error_in_compiled_code_names_no_generated_file(compiler):
    for text in results(job(disagree_in_compiled_code, 2, compiler)):
        sites = re.findall(r" at (.*):\d+$", text, re.MULTILINE)
        assert sites == [os.path.basename(__file__)] * 2, text


SCRIPT = """
import sys, torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

if not hasattr(dist.Backend, "_ensure_backend_registered"):
    import dualplane.backend

dist.init_process_group("dualplane")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for _ in range(12):
    with model.join():
        model(torch.ones(4)).sum().backward()
total = funcol.all_reduce(model.module.bias.grad, "sum", dist.new_group())
assert total.tolist() == [24] * 4
dist.all_reduce(torch.ones(4), async_op=True)
if sys.argv[1] == "destroy":
    dist.destroy_process_group()
"""
DEBUGGING = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "TORCH_FR_BUFFER_SIZE": "100", "TORCH_NCCL_TRACE_BUFFER_SIZE": "100"}


def declare_entry_point(folder):
    """As an installation of this tree would. An editable one has only those of the day it was made."""
    group = "torch.distributed.backends"
    [target] = re.findall(rf'entry-points."{group}"]\ndualplane = "(.*)"', (ROOT / "pyproject.toml").read_text())
    info = folder / "dualplane-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: dualplane\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\ndualplane = {target}\n")


@pytest.mark.long
@pytest.mark.parametrize("env", [{}, DEBUGGING], ids=["plain", "debugging"])
@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_a_script_that_imports_only_torch_ends_in_silence(tmp_path, ending, env):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    declare_entry_point(tmp_path)
    env = {**env, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, "-X", "dev", script, ending]
    with Job(command, env={**env, "RANK": "0"}) as first, Job(command, env={**env, "RANK": "1"}) as second:
        assert [first.wait(), second.wait()] == [(0, "")] * 2
        assert first.pids() + second.pids() == []
