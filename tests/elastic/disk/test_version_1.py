"""Every release must open the checkpoint in version_1/. Never write it again: it stands for users' files.

Two ranks saved it as commit 3, with the values below.
"""

import collections
import datetime
import random
import shutil
import subprocess
import sys
from pathlib import PurePosixPath

import numpy as np
import torch
from torch import nn

import dualplane as dp
from tests.elastic.damage import FIXTURE
from tests.elastic.support import assert_same

MODEL = {"weight": torch.arange(6.0).view(2, 3), "bias": torch.tensor([0.5, -0.5])}
TABLE = torch.arange(10).view(5, 2)  # Sharded by rows.
VALUES = {
    "numbers": (1, 2**70, -0.25, 1 + 2j, None, True),
    "text": ["é", b"\x00\xff", {3}, collections.Counter("aab"), PurePosixPath("a/b"), datetime.date(2020, 2, 29)],
    "tensors": [
        torch.tensor([1j], dtype=torch.complex128),
        torch.ones(2, dtype=torch.bfloat16),
        torch.eye(2).to_sparse(),
    ],
    "numpy": np.float32(1.5),
}


def test_load_checkpoint_opens_it():
    saved = dp.load_checkpoint(FIXTURE)
    assert_same(dict(saved["model"]), MODEL)
    assert_same(saved["optimizer"]["state"][0]["momentum_buffer"], torch.ones(2, 3))
    assert_same(saved["table"], TABLE)
    assert_same(saved["values"], VALUES)
    assert saved["own"] == ["rank 0", "rank 1"]


def _resume(ctx, directory):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    items = {"model": model, "optimizer": optimizer, "table": torch.zeros(5, 2, dtype=torch.int64), "values": None}
    items |= {"generator": random.Random(), "own": dp.PerRank(None)}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(directory))
    assert state.sync().commits == 3
    assert_same([dict(model.state_dict()), state.table, state.values], [MODEL, TABLE, VALUES])
    assert optimizer.param_groups[0]["lr"] == 0
    assert state.generator.random() == random.Random(7).random()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(ctx.rank))
    return state.own


def test_a_job_resumes_from_it(cluster, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / FIXTURE.name)
    assert cluster.run(_resume, "aa", tmp_path, device="cpu") == ["rank 0", "rank 1"]


def test_dualplane_s_own_values_open_under_the_names_that_they_were_saved_with(tmp_path, monkeypatch):
    with dp.CommContext() as ctx:
        state = dp.State(ctx, {"notes": None}, checkpoints=dp.Checkpoints(tmp_path))
        state.notes = notes = [state.sync(), ctx.explain(1)[0]]
        for note, module in zip(notes, ("dualplane.elastic.recovery", "dualplane.collectives.explain"), strict=True):
            monkeypatch.setattr(type(note), "__module__", module)
        state.save()
    code = f"import dualplane; print(dualplane.load_checkpoint({str(tmp_path)!r})['notes'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{notes}\n"
