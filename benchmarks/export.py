"""The time and the memory that `dualplane export` takes, beside `load_checkpoint` and safetensors' `save_file`."""

import argparse
import contextlib
import io
import os
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dualplane as dp
from dualplane.cli import export


def save(ctx, directory, layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(layers)))
    fully_shard(model, mesh=init_device_mesh("cpu", (ctx.world_size,)))
    dp.State(ctx, {"model": model}, checkpoints=dp.Checkpoints(directory)).save()


def with_export(directory, out):
    with contextlib.redirect_stdout(io.StringIO()):
        export.main([str(directory), str(out)])


def with_save_file(directory, out):
    save_file(dp.load_checkpoint(directory, items=["model"])["model"], out)
    with out.open("rb") as file:
        os.fsync(file.fileno())


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(_ctx, write, directory, out):
    before = peak_bytes()
    start = time.perf_counter()
    write(directory, out)
    return time.perf_counter() - start, peak_bytes() - before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="of 268 MB each (%(default)s)")
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "run")
        dp.testing.spawn(save, 2, directory, layers, device="cpu")
        for write in (with_export, with_save_file):
            [(seconds, added)] = dp.testing.spawn(measure, 1, write, directory, Path(scratch, write.__name__))
            print(f"{write.__name__}: {seconds:.1f} s, {added / 1e6:.0f} MB added to the peak")
