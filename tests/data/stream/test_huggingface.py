"""ElasticStream on real Hugging Face datasets, from local files."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

import dualplane as dp
from tests.data.stream.test_stream import load_changed, numbers, run
from tests.data.support import at_size, flat, three_ranks

pytestmark = [pytest.mark.long, pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")]

LENGTHS = [9, 2, 14, 5]


def write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    for shard, samples in enumerate(numbers(LENGTHS)):
        (folder / f"{shard}.json").write_text("".join(json.dumps({"x": x}) + "\n" for x in samples))
        pq.write_table(pa.table({"x": [x + 500 for x in samples]}), folder / f"{shard}.parquet", row_group_size=4)
    return folder


def double(row):
    return {"x": row["x"] * 2}


def is_odd(row):
    return row["x"] % 2 == 1


def xs(rows):
    return [int(row["x"]) for row in rows]


def build(folder, pipeline):
    import datasets

    datasets.config.HF_HUB_OFFLINE = datasets.config.HF_DATASETS_OFFLINE = True
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = -1 if pipeline == "mapped" else 0  # whose shards must not sleep
    lines, tables = (
        datasets.load_dataset(
            kind,
            data_files=sorted(map(str, folder.glob(f"*.{kind}"))),
            split="train",
            streaming=True,
            cache_dir=str(folder.parent / "cache"),
        )
        for kind in ("json", "parquet")
    )
    return {
        "json": lambda: lines,
        "parquet": lambda: tables.with_format("torch"),
        "mapped": lambda: tables.filter(is_odd).map(double).shuffle(seed=1, buffer_size=4),
        "reseeded": lambda: tables.filter(is_odd).map(double).shuffle(seed=2, buffer_size=4),
        "interleaved": lambda: datasets.interleave_datasets([lines, tables], probabilities=[0.3, 0.7], seed=0),
        "in turn": lambda: datasets.interleave_datasets([lines, tables.filter(is_odd)]),
        "joined": lambda: datasets.concatenate_datasets([lines, tables]),
        "skipped": lambda: lines.shuffle(seed=0, buffer_size=8).skip(7),
        "cut": lambda: [lines.shard(4, index) for index in range(4)],
    }[pipeline]()


def run_built(ctx, folder, pipeline, options, state=None, steps=None):
    return run(ctx, build(folder, pipeline), {"global_batch_size": 5, "collate_fn": xs} | options, state, steps)


def list_built(ctx, folder, pipeline):
    if pipeline == "mapped":
        return sorted(2 * x for x in xs(build(folder, "parquet")) if x % 2)
    return sorted(xs(build(folder, "json" if pipeline == "cut" else pipeline)))


@three_ranks
@pytest.mark.parametrize(
    "pipeline", ["json", "parquet", "mapped", "interleaved", "in turn", "joined", "skipped", "cut"]
)
def test_a_dataset_gives_its_own_samples_at_any_size(ranks, tmp_path, pipeline):
    folder = write(tmp_path / "data")
    [(whole, end)] = at_size(ranks, 1, run_built, folder, pipeline, {})
    assert [flat(whole)] == at_size(ranks, 1, list_built, folder, pipeline)
    assert end["splits"] == {"interleaved": 1, "in turn": 1, "skipped": 1, "joined": 5}.get(pipeline, 4)
    before, state = at_size(ranks, 2, run_built, folder, pipeline, {"num_workers": 2}, None, 2)[0]
    after, state = ranks(run_built, folder, pipeline, {}, state)[0]
    assert (before + after, state) == (whole, end)
    if pipeline != "interleaved":  # which stops at another point in each epoch
        [(second, _)] = at_size(ranks, 1, run_built, folder, pipeline, {}, end)
        assert flat(second) == flat(whole) and (second != whole) == (pipeline == "mapped")


def load_built(ctx, folder, pipeline, state):
    return load_changed(ctx, build(folder, pipeline), {"global_batch_size": 5}, state)


@three_ranks
def test_a_changed_dataset_is_noticed_and_a_moved_one_is_not(ranks, tmp_path):
    folder = write(tmp_path / "data")
    states = {name: ranks(run_built, folder, name, {}, None, 1)[0][1] for name in ("json", "mapped")}
    moved = shutil.copytree(folder, tmp_path / "copy")
    assert [ranks(load_built, moved, name, state)[0] for name, state in states.items()] == ["loaded"] * 2
    assert "have changed" in ranks(load_built, folder, "reseeded", states["mapped"])[0]
    (folder / "2.json").write_text('{"x": 1}\n')
    assert "2.json" in ranks(load_built, folder, "json", states["json"])[0]


def make_mistakes(ctx, folder):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(dp.DualplaneError, match=r"cannot read shard 1 of the dataset \(.*1\.json\)"):
        run_built(ctx, folder, "json", {})
    with pytest.raises(ValueError, match="without split_dataset_by_node"):
        dp.ElasticStream(ctx, split_dataset_by_node(build(folder, "json"), ctx.rank, 3), global_batch_size=3)
    with pytest.raises(ValueError, match="takes no read"):
        dp.ElasticStream(ctx, build(folder, "json"), read=iter, global_batch_size=3)


@three_ranks
def test_mistakes_are_named(ranks, tmp_path):
    folder = write(tmp_path / "data")
    (folder / "1.json").write_text("{not json")
    ranks(make_mistakes, folder)


def test_datasets_is_not_imported_for_other_shards():
    program = (
        "import sys, dualplane as dp\n"
        "with dp.CommContext(device='cpu') as ctx:\n"
        "    assert len(list(dp.ElasticStream(ctx, [range(4)], global_batch_size=2))) == 2\n"
        "assert 'datasets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
