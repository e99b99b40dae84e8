"""Every release must finish the epoch that version_1/ began. Never write it again: it stands for users' files.

Two ranks saved it in epoch 1, after 8 steps of each of the loaders below, with seed 7.
"""

import itertools
import shutil
from pathlib import Path

import torch
import xxhash

import dualplane as dp
from tests.data.test_loader import make

FIXTURE = Path(__file__).parent / "version_1"
LARGE = 2_200_000
SIZES = {"small": (50, 4), "large": (LARGE, 200_000)}  # of the dataset, and of a global batch

# What that release went on to give: the samples, or the digest of the 600,000.
SMALL_REST = [7, 28, 36, 6, 26, 39, 2, 21, 12, 10, 32, 46, 20, 23, 19, 43, 47, 31]
LARGE_REST = "b0a3bd8528dbff1c"


def resume(ctx, directory, steps):
    """Take and save some steps, after one that is rolled back. Returns each loader's samples."""
    loaders = {
        name: dp.ElasticLoader(ctx, torch.arange(size), global_batch_size=batch_size)
        for name, (size, batch_size) in SIZES.items()
    }
    state = dp.State(ctx, loaders, checkpoints=dp.Checkpoints(directory))
    state.sync()
    assert len(list(itertools.islice(state.large, 1))) == 1
    state.rollback()
    seen = {}
    for name, loader in loaders.items():
        shares = [batch if loader.weight else batch[:0] for batch in itertools.islice(loader, steps)]
        seen[name] = torch.cat([share for step in zip(*ctx.all_gather(shares), strict=True) for share in step])
    state.save()
    return seen


def test_the_epoch_ends_with_the_samples_that_it_had_left_through_a_second_resume(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "checkpoints")
    first = dp.testing.spawn(resume, 2, directory, 1, device="cpu")[0]
    second = dp.testing.spawn(resume, 3, directory, None, device="cpu")[0]
    assert first["small"].tolist() + second["small"].tolist() == SMALL_REST
    rest = torch.cat([first["large"], second["large"]])
    assert xxhash.xxh3_64_hexdigest(rest.numpy().astype("<i8").tobytes()) == LARGE_REST


def test_later_epochs_are_those_of_a_new_run_and_a_rollback_returns_to_the_saved_order():
    saved = dp.load_checkpoint(FIXTURE)["large"]
    loader = make(torch.arange(LARGE), global_batch_size=200_000)
    loader.load_state_dict(saved)
    rest = torch.cat(list(loader))

    new = make(torch.arange(LARGE), global_batch_size=200_000, seed=7)
    new.load_state_dict(new.state_dict() | {"epoch": 2})
    assert loader.state_dict() == new.state_dict() and new.state_dict()["lazy"]
    assert torch.equal(next(iter(loader)), next(iter(new)))

    new.load_state_dict(saved)
    assert torch.equal(torch.cat(list(new)), rest)
