import dataclasses
import errno
import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dualplane as dp
from dualplane.cli import export as command
from dualplane.cli import main
from dualplane.elastic.restore.weights import SavedWeight
from tests.elastic.damage import FIXTURE


@dataclasses.dataclass
class Notes:
    mask: torch.Tensor


class Odd(nn.Module):
    """Entries of every sort."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 3, dtype=torch.bfloat16)
        self.head = nn.Linear(3, 5, dtype=torch.bfloat16)
        self.head.weight = self.embedding.weight
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(3)
        self.named = nn.ModuleDict({'it\'s "é"]\\': nn.Linear(1, 1)})
        self.register_buffer("mask", torch.rand(3) < 0.5)
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("view", self.conv.weight.detach()[1].mT)
        self.register_buffer("small", torch.randn(3).to(torch.float8_e4m3fn))

    def get_extra_state(self):
        return Notes(torch.ones(2))

    def set_extra_state(self, state):
        pass


def save(directory, **items):
    with dp.CommContext(device="cpu") as ctx:
        return dp.State(ctx, items, checkpoints=dp.Checkpoints(directory)).save()


def read(out):
    files = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    if len(files) > 1:
        index = json.loads((out / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {key: name for name in files for key in files[name]}
    return {key: tensor for tensors in files.values() for key, tensor in tensors.items()}


def assert_same(ours, expected):
    torch.testing.assert_close(ours, dict(expected), rtol=0, atol=0)


@pytest.fixture
def export(capsys):
    def export(*words, code=0):
        found = main(["export", *map(str, words)])
        text = "".join(capsys.readouterr())
        assert found == code, text
        return text

    return export


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run's directory, and its items."""
    directory = tmp_path_factory.mktemp("run")
    lora = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    items = {"model": Odd(), "nets": {"a": nn.Linear(2, 2)}, "wrapper": nn.Sequential(nn.Linear(2, 3)), "step": 3}
    items |= {"sparse": nn.Identity(), "complex": nn.Linear(1, 1, dtype=torch.complex128), "bare": nn.ReLU()}
    items["sparse"].register_buffer("table", torch.eye(2).to_sparse())
    save(directory, **items, lora=dp.TrainableOnly(lora))
    return directory, items | {"lora": lora}


@pytest.mark.parametrize(("size", "block"), [("5GB", 1 << 20), ("100", 12)])
def test_every_tensor_keeps_its_bits_with_no_class(saved, tmp_path, export, monkeypatch, caplog, size, block):
    directory, items = saved
    expected = items["model"].state_dict()
    del expected["_extra_state"]
    monkeypatch.delitem(globals(), "Notes")
    monkeypatch.setattr(command, "BLOCK_BYTES", block)
    with pytest.raises(dp.StateError, match="Notes"):
        dp.load_checkpoint(directory, items=["model"])
    (tmp_path / "config.json").write_text("mine")
    assert "'model' of commit 1" in export(directory, tmp_path, "--max-shard-size", size)
    assert_same(read(tmp_path), expected)
    assert "only tensors: _extra_state" in caplog.text
    assert (tmp_path / "config.json").read_text() == "mine"
    assert (sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]) == (size == "5GB")


def test_inner_items_and_submodules_can_be_chosen(saved, tmp_path, export):
    directory, items = saved
    assert "--item wrapper.0" in export(directory, tmp_path / "whole", "--item=wrapper")
    for name, module in {
        "nets['a']": items["nets"]["a"],
        "wrapper.0": items["wrapper"][0],
        "lora.1": items["lora"][1],
    }.items():
        export(directory, tmp_path / "new" / name, "--item", name)
        assert_same(read(tmp_path / "new" / name), module.state_dict())


def test_format_1(tmp_path, export):
    export(FIXTURE, tmp_path)
    assert_same(read(tmp_path), dp.load_checkpoint(FIXTURE, items=["model"])["model"])


def test_a_url(saved, tmp_path, export):
    directory, items = saved
    store = fsspec.filesystem("memory")
    store.put(str(directory), "/exported", recursive=True)
    try:
        export("memory://exported", tmp_path / "out", "--item=nets['a']")
        assert "model (module)" in export("memory://exported", tmp_path / "other", "--item=net", code=1)
    finally:
        store.rm("/exported", recursive=True)
    assert_same(read(tmp_path / "out"), items["nets"]["a"].state_dict())


def test_a_damaged_checkpoint_is_not_exported_and_the_run_is_not_disturbed(tmp_path, export, caplog):
    model = nn.Linear(2, 2)
    with dp.CommContext(device="cpu") as ctx:
        state = dp.State(ctx, {"model": model}, checkpoints=dp.Checkpoints(tmp_path))
        first = state.save()
        model.bias.data += 1
        [file] = state.save().glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?" if file.read_bytes()[-1:] != b"?" else b"")
    assert str(file) in export(file.parent, tmp_path / "out", code=1)
    assert "of commit 1" in export(tmp_path, tmp_path / "out") and str(file) in caplog.text
    assert_same(read(tmp_path / "out"), dp.load_checkpoint(first)["model"])
    assert_same(read(tmp_path / "out"), dp.load_checkpoint(tmp_path)["model"])
    assert "already holds weights" in export(first, first, code=1)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("net", "has no item 'net'. It holds bare (module), complex (module), lora (module), model (module), nets ("),
        ("step", "is no module. It holds"),
        ("", "has no item ''"),
        ("model.hed", "no tensor under 'hed'. Its submodules are model.conv; model.embedding; model.head"),
        ("model@1", "has no rank 1. It has rank 0."),
        ("lora", "lacks its frozen weights (0.weight; and 1 more)"),
        ("sparse", "not plain tensors, as quantized and sparse ones are not (table)"),
        ("complex", "'weight' has the dtype torch.complex128"),
        ("bare", "has no tensor to export"),
    ],
)
def test_what_cannot_be_exported_is_named(saved, tmp_path, export, item, message):
    assert message in export(saved[0], tmp_path / "out", "--item", item, code=1)
    assert os.listdir(tmp_path) == []


def test_bad_places_and_sizes_are_named(saved, tmp_path, export, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "holds no checkpoint" in export(tmp_path, "out", code=1)
    assert "does not exist" in export("nowhere", "out", code=1)
    assert "must be a local folder" in export(saved[0], "memory://out", code=1)
    Path("file").write_text("mine")
    assert "is not a folder" in export(saved[0], "file", code=1)
    assert "nothing was exported" in export(saved[0], "file/out", code=1)
    for size in ("0", "-1", "big", "5XB"):
        with pytest.raises(SystemExit):
            export(saved[0], "out", f"--max-shard-size={size}")
        assert "such as 500MB" in capsys.readouterr().err
    assert os.listdir() == ["file"]


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "model.safetensors.index.json", "model-00001-of-00009.safetensors", "pytorch_model.bin"],
)
@pytest.mark.parametrize("is_late", [False, True])
def test_other_weights_are_neither_replaced_nor_joined(saved, tmp_path, export, monkeypatch, name, is_late):
    def read_block(*args, original=SavedWeight.read):
        (tmp_path / name).write_text("mine")
        return original(*args)

    monkeypatch.setattr(SavedWeight, "read", read_block)
    if not is_late:
        (tmp_path / name).write_text("mine")
    assert f"already holds weights ({name})" in export(saved[0], tmp_path, code=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_a_second_export_leaves_the_first_alone(saved, tmp_path, export):
    (tmp_path / ".dualplane-export-first").mkdir()
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "another export is writing" in export(saved[0], tmp_path, code=1)
    assert os.listdir(tmp_path) == [".dualplane-export-first"]
    os.close(descriptor)


@pytest.mark.parametrize(("owner", "name"), [(SavedWeight, "read"), (Path, "rename")])
def test_a_full_disk_leaves_nothing(saved, tmp_path, export, monkeypatch, owner, name):
    original = getattr(owner, name)
    calls = iter(range(3, -1, -1))

    def fail_later(*args):
        if not next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args)

    monkeypatch.setattr(owner, name, fail_later)
    assert "No space left" in export(saved[0], tmp_path / "out", "--max-shard-size=1", code=1)
    assert os.listdir(tmp_path) == []


KILLED = """
import os, signal, sys
from dualplane.cli import export, main

def write_then_die(*args, write=export._write_weights):
    write(*args)
    signal.raise_signal(number)

export._write_weights = write_then_die
for number in (signal.SIGTERM, signal.SIGKILL):
    try:
        main(["export", *sys.argv[1:], "--max-shard-size=1"])
    except SystemExit as error:
        print(error.code, os.listdir(sys.argv[2]), flush=True)
"""


@pytest.mark.long
def test_a_kill_leaves_nothing_that_loads_and_the_next_export_clears_up(tmp_path, export):
    killed = subprocess.run([sys.executable, "-c", KILLED, FIXTURE, tmp_path], capture_output=True, timeout=100)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, b"143 []\n"), killed.stderr
    assert [name[0] for name in os.listdir(tmp_path)] == ["."]
    export(FIXTURE, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.long
def test_memory_does_not_grow_with_the_model(tmp_path, export, monkeypatch):
    model = nn.ParameterList([torch.randn(size, 1 << 20) for size in (32, 16, 16)])  # 256 MiB
    save(tmp_path / "run", model=model)
    process = psutil.Process()
    sizes = [process.memory_info().rss]

    def read_block(*args, original=SavedWeight.read):
        block = original(*args)
        sizes.append(process.memory_info().rss)
        return block

    monkeypatch.setattr(SavedWeight, "read", read_block)
    export(tmp_path / "run", tmp_path / "out")
    assert len(sizes) - 1 > 0 and max(sizes) - sizes[0] < 100 << 20
    assert all(torch.equal(tensor, model[int(key)]) for key, tensor in read(tmp_path / "out").items())


def save_in_parallel(ctx, directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (ctx.world_size,))
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7), nn.Linear(7, 1)).bfloat16()  # Some shards are empty.
    model[1].weight = model[0].weight
    columns = nn.Linear(5, 2)
    wrapped = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    plain = {"model": model, "columns": columns, "wrapped": wrapped}
    expected = {name: {key: one.clone() for key, one in module.state_dict().items()} for name, module in plain.items()}
    fully_shard(model, mesh=mesh)
    columns.weight = nn.Parameter(distribute_tensor(columns.weight.data, mesh, [Shard(1)]))
    columns.bias = nn.Parameter(distribute_tensor(columns.bias.data, mesh, [Replicate()]))
    wrapped[0] = torch.compile(wrapped[0])
    experts = nn.Linear(2, 2)
    experts.bias.data += ctx.rank
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(experts, ["bias"])
    torch.manual_seed(ctx.rank)
    own = nn.Linear(2, 2)
    stage = nn.ModuleDict({str(ctx.rank): nn.Linear(2, 2)})
    items = plain | {"wrapped": torch.compile(dp.DDP(ctx, wrapped)), "experts": dp.DDP(ctx, experts)}
    items |= {"own": dp.PerRank(own), "stages": dp.PerRank(stage)}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    state.sync()
    state.save()
    return expected | {"own": own.state_dict(), "experts": experts.state_dict(), "stages": stage.state_dict()}


@pytest.mark.long
def test_shards_wrappers_stages_and_each_rank_s_own(tmp_path, export, monkeypatch):
    run = tmp_path / "run"
    ranks = dp.testing.spawn(save_in_parallel, 3, run, device="cpu")
    monkeypatch.setattr(command, "BLOCK_BYTES", 16)
    expected = {name: ranks[0][name] for name in ("model", "columns", "wrapped")}
    expected |= {f"{name}@{rank}": ranks[rank][name] for name in ("own", "experts") for rank in (0, 2)}
    expected["stages"] = {key: one for rank in ranks for key, one in rank["stages"].items()}
    for name, weights in expected.items():
        export(run, tmp_path / name, "--item", name)
        assert_same(read(tmp_path / name), weights)
    for name in ("own", "experts"):
        assert f"ranks 0-2. Choose one rank's, as in --item {name}@0" in export(run, tmp_path, "--item", name, code=1)
    next(run.glob("*/shards-1-*")).unlink()
    assert "shards-1-" in export(run, tmp_path / "out", code=1)
