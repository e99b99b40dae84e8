"""FSDP2 and other DTensor state."""

import os

import pytest
import torch
from torch import nn

import dualplane as dp
from dualplane.elastic.commit.memory import segments
from dualplane.elastic.restore import transfer
from tests.elastic.support import assert_same, logged


def _model(seed):
    """Shapes that 2, 3 and 4 ranks cut unevenly, and that leave some with nothing."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()


def _mesh(ctx, shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(ctx.device.type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def _whole(value):
    if isinstance(value, dict):
        return {key: _whole(inner) for key, inner in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value.clone()).cpu()
    return value


def _train(ctx, shape, steps, directory=None, seed=0, hosts=None):
    """Shard over a mesh of this shape (None: not at all), resume, and train. Every rank sees the same batch."""
    from torch.distributed.fsdp import fully_shard

    transfer.SHARD_BATCH_BYTES = 64
    model = _model(seed).to(ctx.device)
    if shape is not None:
        mesh = _mesh(ctx, shape)
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    checkpoints = directory and dp.Checkpoints(directory / hosts[ctx.rank] if hosts else directory, every=2)
    state = dp.State(ctx, {"model": model, "optimizer": optimizer}, checkpoints=checkpoints)

    def look():
        return _whole({"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()})

    def step():
        x = torch.arange(8.0, dtype=torch.float64, device=ctx.device).view(2, 4).add(state.commits).sin()
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    with logged() as messages:
        report = state.sync()
    start = look()
    step()
    state.rollback()
    assert_same(look(), start)
    for _ in range(steps):
        step()
        state.commit()
    end = look()
    ctx.barrier()
    return {"report": report, "start": start, "end": end, "log": messages}


def test_the_same_size_resumes_from_memory_bit_for_bit(cluster):
    expected = cluster.run(_train, "cd", (2,), 4)[0]["end"]
    cluster.run(_train, "ab", (2,), 2)
    for result in cluster.run(_train, "ab", (2,), 2, None, 1):
        assert (result["report"].source, result["report"].commits) == ("memory", 2)
        assert result["report"].bytes_moved == 0
        assert_same(result["end"], expected)


@pytest.mark.long
def test_resharding_through_memory_and_disk(cluster, tmp_path):
    last = cluster.run(_train, "ab", (2,), 1, tmp_path)[0]["end"]
    for hosts, shape, source in (
        ("aab", (3,), "memory"),
        ("aabb", (2, 2), "memory"),
        ("cc", (2,), "disk"),
        ("d", None, "disk"),
        ("dd", (2,), "memory"),
    ):
        saved = dp.load_checkpoint(tmp_path)
        assert_same({**saved, "model": dict(saved["model"])}, last)
        result = cluster.run(_train, hosts, shape, 1, tmp_path, len(hosts))[-1]
        assert result["report"].source == source
        assert_same(result["start"], last)
        last = result["end"]


def test_shards_lost_with_a_host(cluster, tmp_path):
    at_2 = cluster.run(_train, "ab", (2,), 2, tmp_path)[0]["end"]
    cluster.run(_train, "ab", (2,), 3, tmp_path)
    cluster.lose("b")
    for mirror in cluster.folder("a").glob("*/mirror-*.data"):  # As if the host that had the copies were lost too.
        segments.remove(mirror)
    for number in (2, 4, 5):
        (tmp_path / f"commit-{number:08d}").rename(tmp_path / f".away-{number}")
    with pytest.raises(dp.StateError, match="shards of commit 5 were lost with a host"):
        cluster.run(_train, "a", (1,), 0, tmp_path)
    (tmp_path / ".away-2").rename(tmp_path / "commit-00000002")
    result = cluster.run(_train, "ab", (2,), 0, tmp_path)[0]
    assert (result["report"].source, result["report"].commits) == ("disk", 2)
    assert "checkpoint of commit 2: shards of commit 5 were lost with a host" in result["log"][0]
    assert_same(result["start"], at_2)


def test_shards_in_separate_directories_are_whole_together(cluster, tmp_path):
    last = cluster.run(_train, "ab", (2,), 1, tmp_path, 0, "ab")[0]["end"]
    with pytest.raises(dp.StateError, match=r"lacks shards of model\.0"):
        dp.load_checkpoint(tmp_path / "a")
    assert_same(cluster.run(_train, "cd", (2,), 0, tmp_path, 1, "ba")[0]["start"], last)


def _tensors(ctx, shape, placements, first):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, whole = _mesh(ctx, shape), torch.arange(5.0 * 4096, device=ctx.device).view(5, 4096)
    spread = [Replicate() if dim is None else Shard(dim) for dim in placements]
    tensor = distribute_tensor(whole * first, mesh, spread, src_data_rank=None)
    state = dp.State(ctx, {"t": tensor, "nested": {"inner": [tensor * 2]}})
    state.sync()
    state.commit()
    assert state.t is tensor and torch.equal(tensor.full_tensor(), whole)
    assert torch.equal(state.nested["inner"][0].full_tensor(), whole * 2)
    state.t = DTensor.from_local(whole, mesh, [Partial()] * len(shape))
    with pytest.raises(dp.EncodeError, match="pending reduction"):
        state.commit()


def test_two_dimensional_meshes_and_replicated_shards(cluster):
    cluster.run(_tensors, "aaaa", (2, 2), (0, 1), True)
    cluster.run(_tensors, "aabb", (2, 2), (1, None), False)
    sizes = {path.name: os.path.getsize(path) for path in cluster.folder("b").glob("*/shards-*.data")}
    assert sizes["shards-0.0.data"] - sizes["shards-1.0.data"] >= 5 * 4096 * 4  # A host keeps a shard once.
    cluster.run(_tensors, "abab", (2, 2), (1, None), False)
    cluster.lose("a")  # Host b has a replica of each of its shards.
    cluster.run(_tensors, "b", (1,), (0,), False)


def _tensor_parallel(ctx, shape, directory, seed):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(seed)
    model, mesh = nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 3)).to(ctx.device), _mesh(ctx, shape)
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["outer"])
    part = ctx.split(ctx.rank % 2)
    with pytest.raises(dp.StateError, match="ranks outside this context"):
        dp.State(part, {"model": model}).commit()
    state = dp.State(ctx, {"model": model}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    state.save()
    return _whole(dict(model.state_dict()))


def test_fsdp_over_tensor_parallelism(cluster, tmp_path):
    saved = cluster.run(_tensor_parallel, "aaaa", (2, 2), tmp_path, 0)[0]
    assert_same(dict(dp.load_checkpoint(tmp_path)["model"]), saved)
    assert_same(cluster.run(_tensor_parallel, "bbb", (3, 1), tmp_path, 1)[0], saved)


def _count_in_shards(ctx, directory):
    """Returns this rank's rows as they were resumed. It then adds 100 to all, commits, and returns them too."""
    from torch.distributed.tensor import DTensor, Shard

    rows = torch.arange(12.0, device=ctx.device).view(6, 2).chunk(ctx.world_size)[ctx.rank].clone()
    weight = DTensor.from_local(rows, _mesh(ctx, (ctx.world_size,)), [Shard(0)])
    state = dp.State(ctx, {"weight": weight}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    resumed = rows[:, 0].tolist()
    rows += 100
    state.commit()
    rows.zero_()
    state.rollback()
    return resumed, rows[:, 0].tolist()


@pytest.mark.gpu
def test_gpu_shards_are_committed_and_resharded(cluster, tmp_path):
    assert cluster.run(_count_in_shards, "aa", tmp_path) == [
        ([0, 2, 4], [100, 102, 104]),
        ([6, 8, 10], [106, 108, 110]),
    ]
    resumed = [rows for rows, _ in cluster.run(_count_in_shards, "aaa", tmp_path)]
    assert resumed == [[100, 102], [104, 106], [108, 110]]


@pytest.mark.gpu(real_only="FSDP frees memory across streams by a rule that the simulation does not know")
def test_fsdp_is_resharded_on_the_gpu(cluster, tmp_path):
    last = cluster.run(_train, "aa", (2,), 3, tmp_path)[0]["end"]
    assert_same(cluster.run(_train, "aaa", (3,), 1, tmp_path, 1)[0]["start"], last)


def _stage(ctx, directory, wrap):
    """Two stages whose weights start at 1 and 2, each sharded over half of the ranks."""
    from torch.distributed.fsdp import fully_shard

    number = ctx.rank // (ctx.world_size // 2)
    stage = nn.Linear(2, 4, bias=False)
    nn.init.constant_(stage.weight, number + 1)
    fully_shard(stage, mesh=_mesh(ctx, (2, ctx.world_size // 2))["inner"])
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.25, momentum=0.5)
    items = {"stage": stage, "optimizer": optimizer}
    state = dp.State(ctx, {name: wrap(item) for name, item in items.items()}, checkpoints=dp.Checkpoints(directory))
    state.sync()
    for keep in (False, True):
        stage(torch.full((2,), number + 1.0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.save() if keep else state.rollback()
    return _whole(stage.state_dict())["weight"].unique().item()


def _unreduced(ctx):
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(1, 2, bias=False)
    fully_shard(model, mesh=_mesh(ctx, (2,)))
    state = dp.State(ctx, {"model": model})
    state.sync()
    model.set_requires_gradient_sync(False)
    model(torch.tensor([torch.nan])).sum().backward()
    with pytest.raises(dp.StateError, match=r"has not reduced\. Commit after the step"):
        state.commit()
    state.rollback()
    model.set_requires_gradient_sync(True)
    model(torch.ones(1)).sum().backward()
    return model.weight.grad.full_tensor().flatten().tolist()


@pytest.mark.long
def test_gradients_that_fsdp_has_not_reduced_are_refused_and_rolled_back(cluster):
    assert cluster.run(_unreduced, "aa") == [[1, 1]] * 2


def _as_it_is(item):
    return item


@pytest.mark.long
def test_pipeline_stages_each_keep_their_own_shards(cluster, tmp_path):
    with pytest.raises(dp.StateError, match=r'stage.weight differs on rank 2.*"stage": dp.PerRank'):
        cluster.run(_stage, "aaaa", tmp_path, _as_it_is)
    assert cluster.run(_stage, "aaaa", tmp_path, dp.PerRank) == [0.75, 0.75, 1.5, 1.5]
    assert [own["weight"].unique().item() for own in dp.load_checkpoint(tmp_path)["stage"]] == [0.75, 0.75, 1.5, 1.5]
    assert cluster.run(_stage, "aa", tmp_path, dp.PerRank) == [0.375, 0.75]
