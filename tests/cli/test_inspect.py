import dataclasses
import json
import os

import pytest
import torch

import dualplane as dp
from dualplane.cli import main
from tests.elastic.damage import FIXTURE


@pytest.fixture
def saved(tmp_path):
    """Checkpoints of commits 1 and 2, and `best`. They hold a class that cannot be looked up."""

    @dataclasses.dataclass
    class Hidden:
        mask: torch.Tensor

    Hidden.__qualname__ = "Hidden"
    globals()["Hidden"] = Hidden
    with dp.CommContext(device="cpu") as ctx:
        items = {"model": torch.nn.Linear(3, 2), "config": Hidden(torch.ones(5).bool()), "own": dp.PerRank(1)}
        items["many"] = [torch.zeros(1) for _ in range(10)]
        state = dp.State(ctx, items, checkpoints=dp.Checkpoints(tmp_path))
        state.save()
        state.save("best")
    del globals()["Hidden"]
    return tmp_path


def inspect(capsys, *words):
    code = main(["inspect", *map(str, words)])
    return code, "".join(capsys.readouterr())


def test_it_lists_checkpoints_and_the_newest_one_s_items(saved, capsys):
    with pytest.raises(dp.StateError, match="Hidden"):
        dp.load_checkpoint(saved)
    code, text = inspect(capsys, saved)
    assert code == 0
    assert [line.split(":")[0] for line in text.splitlines() if line[0] != " "] == [
        "commit-00000002",
        "commit-00000001",
        "best",
    ]
    assert text.count("checksums ok") == 3 and text.count("model.weight  float32[2, 3]  24 B") == 1
    assert "config.mask  bool[5]" in text and "own of rank 0: value" in text and "and 2 more" in text
    assert "many.9" in inspect(capsys, saved / "best", "--all")[1]


def test_json_shows_whole_shapes_of_sharded_tensors(capsys):
    code, text = inspect(capsys, FIXTURE, "--json")
    [report] = json.loads(text)["checkpoints"]
    assert (code, report["ok"], report["commits"], report["world_size"]) == (0, True, 3, 2)
    [table] = (item["tensors"] for item in report["items"] if item["name"] == "table")
    assert table == [{"name": "table", "dtype": "int64", "shape": [5, 2], "bytes": 80, "sharded": True}]


def test_damage_is_named_and_fails_the_command(saved, capsys):
    file = next((saved / "commit-00000002").glob("*.safetensors"))
    os.truncate(file, 10)
    code, text = inspect(capsys, saved)
    assert code == 1 and f"UNUSABLE: {file} is damaged" in text and "model.weight" in text
    report = json.loads(inspect(capsys, saved, "--json")[1])
    assert (report["ok"], [one["ok"] for one in report["checkpoints"]]) == (False, [False, True, True])


def test_a_path_with_no_checkpoint(tmp_path, capsys):
    assert inspect(capsys, tmp_path) == (1, f"dualplane inspect: {tmp_path} holds no checkpoint\n")
    assert "does not exist" in inspect(capsys, tmp_path / "nowhere")[1]
