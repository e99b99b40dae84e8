"""`torch.compile` stops at the library's front, from whichever side a compiled function comes to it."""

from pathlib import Path

import pytest
import torch
from torch._dynamo.convert_frame import input_codes
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import dualplane as dp
from dualplane.config import SIZES

pytestmark = pytest.mark.long

PACKAGE = Path(dp.__file__).parent
# These only keep an attribute, or pass their work on to a function that is not compiled.
FRONT = {name for name in vars(dp.CommContext) if not name.startswith("_")}
FRONT |= {"__getattr__", "epoch", "indices", "weight", "_pre_forward", "_post_forward"}


def make_calls(ctx, folder):
    peer = 1 - ctx.rank
    assert ctx.all_reduce(1) == 2  # the compiler passes over a frame with no tensor, but not over those below it
    assert ctx.broadcast(torch.ones(2) if ctx.rank == 0 else None).tolist() == [1, 1]
    assert len(ctx.all_gather(torch.ones(2), async_op=True).wait()) == 2
    sent = ctx.send(torch.ones(2), dst=peer, async_op=True)
    assert ctx.recv(src=peer).tolist() == [1, 1]
    sent.wait()
    assert sent.done()
    assert len(ctx.explain(torch.ones(2))) == 1
    assert ctx.stats()["control"]["calls"] > 0
    ctx.split(0).close()


def wrap_model(ctx):
    return dp.DDP(ctx, torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))


def train(ctx, folder):
    SIZES.write_back = 0  # so that sums go straight into the gradients
    ddp = wrap_model(ctx)
    for _ in range(3):
        ddp(torch.randn(3, 4)).sum().backward()


def train_with_a_hook_and_join(ctx, folder):
    ddp = wrap_model(ctx)
    ddp.register_comm_hook(ddp.process_group, allreduce_hook)
    with ddp.join():
        for _ in range(2 + ctx.rank):
            ddp(torch.randn(3, 4)).sum().backward()


def keep_state(ctx, folder):
    loader = dp.ElasticLoader(ctx, torch.ones(4, 2), global_batch_size=2)
    state = dp.State(ctx, {"total": torch.zeros(2), "loader": loader}, checkpoints=dp.Checkpoints(folder))
    state.sync()
    for batch in loader:
        state.total.add_(batch[0])
        state.commit()
    state.rollback()
    assert dp.load_checkpoint(state.save())["total"].tolist() == [2, 2]


def functions_met_by_the_compiler(ctx, program, folder):
    torch.compile(program, backend="eager")(ctx, folder)
    codes = [code for reference in input_codes.seen if (code := reference()) is not None]
    assert program.__code__ in codes
    return {code.co_name for code in codes if Path(code.co_filename).is_relative_to(PACKAGE)}


@pytest.mark.parametrize("program", [make_calls, train, train_with_a_hook_and_join, keep_state])
def test_the_compiler_meets_only_the_front(program, tmp_path):
    for names in dp.testing.spawn(functions_met_by_the_compiler, 2, program, tmp_path, device="cpu"):
        assert names - FRONT == set()
