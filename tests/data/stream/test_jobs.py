"""ElasticStream in whole jobs: killed, and on a GPU."""

import pytest

import dualplane as dp
from tests.data.stream.test_stream import numbers, write_shards
from tests.support.verify import verify

SCRIPT = """
import random
from pathlib import Path

import torch

import dualplane as dp


def read(path):
    for line in path.read_text().split():
        yield torch.tensor([int(line) / 6000, random.random()])


def train(ctx):
    torch.manual_seed(0)
    model = dp.DDP(ctx, torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"global_batch_size": 12, "max_batch_size": 3, "shuffle_buffer": 4, "splits": 3, "num_workers": 1}
    count = lambda batch: (batch > 0.5).sum()
    stream = dp.ElasticStream(ctx, sorted(Path(FOLDER).iterdir()), read=read, count=count, **options)
    state = dp.State(ctx, {"model": model, "optimizer": optimizer, "stream": stream}, checkpoints=dp.Checkpoints("run"))
    state.sync()
    while stream.epoch < 3:
        for batch in stream:
            (model(batch).square().mean() * stream.weight).backward()
            if stream.ends_step:
                optimizer.step()
                optimizer.zero_grad()
            state.commit()


if __name__ == "__main__":
    with dp.CommContext() as ctx:
        train(ctx)
"""


@pytest.mark.long
@pytest.mark.timeout(300)
def test_a_job_that_is_killed_at_every_commit_has_the_same_bits(tmp_path):
    write_shards(tmp_path / "data")
    (tmp_path / "train.py").write_text(SCRIPT.replace("FOLDER", repr(str(tmp_path / "data"))))
    code, output = verify(tmp_path, "--commits=4", "--nproc-per-node=2", "train.py", timeout=280)
    assert code == 0 and "through 4 resumes" in output, output


def load_pinned_batches(ctx):
    stream = dp.ElasticStream(ctx, numbers([5]), global_batch_size=2, pin_memory=True)
    return [(batch.is_pinned(), stream.weight) for batch in stream]


@pytest.mark.long
@pytest.mark.gpu
def test_batches_are_pinned():
    first, second = dp.testing.spawn(load_pinned_batches, 2, data_backend="gloo")
    assert (first, second) == ([(True, 1), (True, 1), (True, 2)], [(True, 1), (True, 1), (True, 0)])
