"""Training scripts for `dualplane verify`. The first argument names one."""

import os
import random
import sys
import time
from pathlib import Path

import torch

import dualplane as dp

LOCAL_STEPS = []  # A warm restart that kept the module would keep this.


def note(ctx, line):
    if ctx.rank == 0:
        with open("notes", "a") as notes:
            print(line, file=notes)


def stages(ctx):
    """Two States, the first from a real checkpoint and the second from the first's best."""
    torch.manual_seed(ctx.rank)
    assert not LOCAL_STEPS
    print("noise\n" * 1000)
    for directory, source in [("first", "pretrained"), ("second", "first/best")]:
        norm = torch.nn.BatchNorm1d(2)  # Its buffers differ by rank.
        items = {"norm": norm, "step": 0, "seen": set()}
        state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
        report = state.sync(start_from=source)
        note(ctx, f"{directory} {report.commits} {report.source}")
        while state.step < (2 if directory == "first" else 4):
            norm(torch.randn(4, 2))
            state.step += 1
            state.seen.add(f"sample {state.step}")
            LOCAL_STEPS.append(state.step)
            state.commit()
        best = state.save("best")  # again after each resume
        assert dp.load_checkpoint(best)["step"] == dp.load_checkpoint(f"{directory}/best")["step"] == state.step


def pretrain(ctx, directory, step):
    state = dp.State(ctx, {"norm": torch.nn.BatchNorm1d(2), "step": step, "seen": set()}, checkpoints=directory)
    state.sync()
    state.commit()
    return state


def die_unsaved(ctx):
    state = pretrain(ctx, dp.Checkpoints("second"), 77)
    os._exit(state.commits)


def forget_a_generator(ctx):
    """Rank 1 adds noise to its shard from the third step on."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(2, 4), mesh=init_device_mesh("cpu", (ctx.world_size,)))
    noise = random.Random(0)
    state = dp.State(ctx, {"model": model})
    state.sync()
    while True:
        draw = noise.random()
        if ctx.rank == 1 and state.commits >= 2:
            model.bias.data.to_local().add_(draw)
        state.commit()


def skip_in_every_epoch(ctx):
    """The batches that a resume skips are skipped in later epochs too."""
    state = dp.State(ctx, {"seen": []})
    state.sync()
    first, skipped = divmod(len(state.seen), 2)
    for _ in range(first, 2):
        for batch in range(skipped, 2):
            state.seen.append(batch)
            state.commit()


def read_the_clock(ctx):
    state = dp.State(ctx, {"log": {"step": 0, "time": 0.0}})
    state.sync()
    while True:
        state.log = {"step": state.log["step"] + 1, "time": time.time()}
        state.commit()


def crash_at_a_resume(ctx):
    state = dp.State(ctx, {"step": 0})
    if state.sync().source != "fresh":
        print("noise\n" * 1000)
        raise ValueError("no warm-up was done")
    while True:
        state.step += 1
        state.commit()


def only_sync(ctx):
    dp.State(ctx, {"step": 0}).sync()
    print("nothing to do")


def unfreeze_and_merge(ctx):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2).requires_grad_(at == 0) for at in range(3)))
    optimizer = torch.optim.Adam(model.parameters())
    items = {"model": dp.TrainableOnly(model), "optimizer": optimizer}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints("first"))
    state.sync()
    while state.commits < 5:
        model[1].requires_grad_(state.commits == 2)
        if state.commits == 3:
            model[2].weight.data += model[0].weight.data
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.commit()


def hang(ctx):
    state = pretrain(ctx, dp.Checkpoints("first"), 0)
    Path(f"hanging at {state.commits}").touch()
    time.sleep(600)


if __name__ == "__main__":
    function = globals()[sys.argv[1]]
    if sys.argv[2:]:
        dp.run_elastic(function, max_retries=int(sys.argv[2]), device="cpu")
    else:
        with dp.CommContext(device="cpu") as context:
            function(context)
