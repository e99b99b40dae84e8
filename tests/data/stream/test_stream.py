"""ElasticStream on real ranks."""

import copy
import functools
import gc
import importlib
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import tarfile
import time
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import dualplane as dp
from dualplane.data.stream.pickling import pack, unpack
from tests.data.support import at_size, flat, take_steps, three_ranks
from tests.data.test_loader import draws, seed_everything

pytestmark = three_ranks

LENGTHS = [7, 0, 3, 12, 1, 0, 9]


def numbers(lengths):
    return [range(1000 * shard, 1000 * shard + length) for shard, length in enumerate(lengths)]


def write_shards(folder, lengths=LENGTHS):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"part-{shard}.txt" for shard in range(len(lengths))]
    for path, samples in zip(paths, numbers(lengths), strict=True):
        path.write_text("".join(f"{sample}\n" for sample in samples))
    return paths


def read_lines(path):
    with open(path) as file:
        yield from map(int, file)


def run(ctx, shards, options, state=None, steps=None):
    stream = dp.ElasticStream(ctx, shards, **options)
    if state is not None:
        stream.load_state_dict(state)
    batches = take_steps(ctx, stream, steps)
    assert all(other == stream.state_dict() for other in ctx.all_gather(stream.state_dict()))
    return batches, stream.state_dict()


def expected_batches(shards, size, splits):
    """One sample of each split in turn."""
    dealt = [itertools.chain(*shards[split::splits]) for split in range(splits)]
    merged = [sample for turn in itertools.zip_longest(*dealt) for sample in turn if sample is not None]
    return [sorted(merged[at : at + size]) for at in range(0, len(merged), size)]


def check_random_layouts(ctx):
    draw = random.Random(0)
    for _ in range(25):
        shards = numbers([draw.choice([0, 1, 2, 5, 9, 60]) for _ in range(draw.choice([1, 2, 3, 7, 15]))])
        size, splits = draw.randint(1, 10), draw.choice([None, None, 1, 2, 20])
        options = {"global_batch_size": size, "splits": splits, "max_batch_size": draw.choice([None, 1, 2])}
        batches, state = run(ctx, shards, options)
        assert batches == expected_batches(shards, size, min(splits or size, len(shards)))
        assert (state["epoch"], state["position"]) == (1, 0)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_layout_gives_full_global_batches_in_equal_shares(ranks, size):
    at_size(ranks, size, check_random_layouts)


@pytest.mark.parametrize("buffer", [0, 4])
def test_a_resume_at_every_step_and_at_another_size_gives_the_same_batches(ranks, buffer):
    options = {"global_batch_size": 5, "splits": 3, "shuffle_buffer": buffer, "seed": 3}
    whole, end = at_size(ranks, 1, run, numbers(LENGTHS), options)[0]
    assert flat(whole) == flat(numbers(LENGTHS))
    state, seen = None, []
    for size in itertools.islice(itertools.cycle([3, 1, 2]), len(whole)):
        batches, state = at_size(ranks, size, run, numbers(LENGTHS), options, json.loads(json.dumps(state)), 1)[0]
        seen += batches
        options = options | {"seed": 9, "splits": 2, "max_batch_size": size}  # the saved seed and splits count
    assert (seen, state) == (whole, end)


def test_the_order_never_changes_and_differs_by_epoch_and_seed(ranks):
    def orders(seed):
        options = {"global_batch_size": 1, "splits": 2, "shuffle_buffer": 3, "seed": seed}
        first, state = at_size(ranks, 1, run, numbers([4, 4, 2]), options)[0]
        second, _ = at_size(ranks, 1, run, numbers([4, 4, 2]), options, state)[0]
        return [[sample for [sample] in epoch] for epoch in (first, second)]

    found = orders(0) + orders(1)
    assert found[0][:6] == [1000, 1, 1001, 3, 1003, 0]  # saved positions refer to it
    assert len(set(map(tuple, found))) == 4 and len({tuple(sorted(order)) for order in found}) == 1


def test_another_batch_size_finishes_the_epoch(ranks):
    before, state = at_size(ranks, 2, run, numbers(LENGTHS), {"global_batch_size": 6}, None, 2)[0]
    after, _ = at_size(ranks, 3, run, numbers(LENGTHS), {"global_batch_size": 4}, state)[0]
    assert list(map(len, after)) == [4] * 5 and flat(before + after) == flat(numbers(LENGTHS))


def resume_at_every_step(ctx, buffer):
    opened = []
    shards = numbers([4, 6, 2, 0, 4, 5])

    def read(shard):
        opened.append(shard.start)
        return shard

    options = {"global_batch_size": 2, "read": read, "shuffle_buffer": buffer}
    for steps in range(1, 11):
        before, state = run(ctx, shards, options, steps=steps)
        opened.clear()
        run(ctx, shards, options, state)
        unfinished = [shard.start for shard in shards if not set(shard) <= set(flat(before))]
        assert [start for start in flat(ctx.all_gather(opened)) if start != 3000] == unfinished


@pytest.mark.parametrize("buffer", [0, 3])
def test_a_resume_reads_no_finished_shard_again(ranks, buffer):
    at_size(ranks, 2, resume_at_every_step, buffer)


OWN_GENERATOR = np.random.default_rng(5)


def read_noisily(shard):
    assert get_worker_info() is None  # or a reader would take only its worker's part of the shard
    for sample in shard:
        yield torch.tensor([sample, *draws(), OWN_GENERATOR.random()], dtype=torch.float64)


def noisy_epochs(ctx, options):
    seed_everything()
    expected = draws()
    seed_everything()
    stream = dp.ElasticStream(
        ctx, numbers(LENGTHS), read=read_noisily, global_batch_size=5, shuffle_buffer=2, **options
    )
    before = take_steps(ctx, stream, 2)
    saved = stream.state_dict()
    take_steps(ctx, stream, 2)
    stream.load_state_dict(saved)
    epochs = before + take_steps(ctx, stream) + take_steps(ctx, stream)
    assert draws() == expected
    return epochs


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, {"max_batch_size": 1}),
        (2, {"num_workers": 2, "persistent_workers": True}),
        pytest.param(3, {"num_workers": 3}, marks=pytest.mark.long),
        pytest.param(
            1,
            {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
            marks=pytest.mark.long,
        ),
    ],
)
def test_augmentations_do_not_depend_on_ranks_workers_or_resumes(ranks, size, options):
    [alone] = at_size(ranks, 1, noisy_epochs, {})
    assert len({draw for sample in flat(alone) for draw in sample[1:]}) == 2 * 4 * sum(LENGTHS)
    assert at_size(ranks, size, noisy_epochs, options)[0] == alone


def read_with_late_draws(shard):
    for sample in shard:
        yield [sample, random.random() if sample % 1000 > 300 else 0.0]


def draw_late(ctx, steps):
    options = {"global_batch_size": 40, "read": read_with_late_draws, "collate_fn": list, "splits": 2}
    seed_everything()
    expected = draws()
    seed_everything()
    before, state = run(ctx, numbers([320, 10, 330, 340]), options, steps=steps)
    after, _ = run(ctx, numbers([320, 10, 330, 340]), options, state)
    assert draws() == expected
    return before + after


def test_a_reader_that_begins_to_draw_late_is_seeded_too(ranks):
    [whole] = at_size(ranks, 1, draw_late, 1)
    assert [sample for sample, _ in flat(whole)] == flat(numbers([320, 10, 330, 340]))
    assert len({draw for _, draw in flat(whole)}) == 1 + 19 + 29 + 39
    assert at_size(ranks, 2, draw_late, 16)[0] == ranks(draw_late, 23)[0] == whole


class Thinned:
    """A shard that is an object with a generator."""

    def __init__(self, path, generator=None):
        self.path = path
        self.generator = generator or random.Random(0)

    def __iter__(self):
        return (sample + self.generator.random() for sample in read_lines(self.path))


def read_by_initial_seed(path):
    generator = random.Random(torch.initial_seed())
    return (sample + generator.random() for sample in read_lines(path))


def second_epoch(ctx, paths, kind, is_resumed):
    def make():
        torch.manual_seed(ctx.world_size)
        if kind == "initial seed":
            return dp.ElasticStream(ctx, paths, read=read_by_initial_seed, global_batch_size=4, splits=2)
        shared = random.Random(0) if kind == "shared" else None
        return dp.ElasticStream(ctx, [Thinned(path, shared) for path in paths], global_batch_size=4, splits=2)

    stream = make()
    take_steps(ctx, stream)
    before = take_steps(ctx, stream, 3)
    if is_resumed:
        state, stream = stream.state_dict(), make()
        stream.load_state_dict(state)
    return before + take_steps(ctx, stream)


@pytest.mark.parametrize("kind", ["own", "shared", "initial seed"])
def test_every_shard_finds_its_own_seeds(ranks, tmp_path, kind):
    paths = write_shards(tmp_path)
    [whole] = at_size(ranks, 1, second_epoch, paths, kind, False)
    assert len({round(sample % 1, 9) for sample in flat(whole)}) == sum(LENGTHS)
    assert ranks(second_epoch, paths, kind, True)[0] == whole


def test_shards_that_are_objects_are_known_by_their_files(ranks, tmp_path):
    shards = list(map(Thinned, write_shards(tmp_path)))
    options = {"global_batch_size": 3}
    _, state = ranks(run, shards, options, None, 2)[0]
    assert ranks(load_changed, shards, options, state)[0] == "loaded"
    assert "have changed" in ranks(load_changed, shards[::-1], options, state)[0]
    shards[3].path.write_text("1\n")
    assert re.search(r"saved: shard 3 \(Thinned with .*part-3", ranks(load_changed, shards, options, state)[0])


def collate_twice(ctx):
    def collate(samples):
        return [sample.pop("x") for sample in samples], draws()

    def make():
        read = lambda shard: ({"x": x} for x in shard)  # noqa: E731
        return dp.ElasticStream(ctx, numbers([9]), read=read, global_batch_size=4, max_batch_size=1, collate_fn=collate)

    seed_everything()
    expected = draws()
    seed_everything()
    stream, resumed = make(), make()
    whole = [(batch, stream.weight, stream.state_dict()) for batch in stream]
    resumed.load_state_dict(whole[1][2])
    assert [(batch, resumed.weight, resumed.state_dict()) for batch in resumed] == whole[2:]
    assert draws() == expected
    return [batch[1] for batch, _, _ in whole]


def test_collate_fn_is_seeded_and_may_change_its_samples(ranks):
    assert len(set(flat(ranks(collate_twice)))) == 3 * 5


class Opaque:
    def __init__(self, number):
        self.number = number


def read_opaque(shard):
    return map(Opaque, shard)


def numbers_of(samples):
    return [sample.number for sample in samples]


@pytest.mark.parametrize("lengths", [[200], LENGTHS])
def test_samples_that_cannot_be_sent_are_shared_out_all_the_same(ranks, lengths):
    options = {"global_batch_size": 5, "splits": 2, "shuffle_buffer": 3}
    opaque = options | {"read": read_opaque, "collate_fn": numbers_of}
    assert ranks(run, numbers(lengths), opaque)[0] == at_size(ranks, 1, run, numbers(lengths), options)[0]


def read_mapped(ctx, path):
    opened = []

    def read(path):
        opened.append(path)
        return ({"row": row} for row in np.load(path, mmap_mode="r"))

    options = {"global_batch_size": 6, "read": read, "collate_fn": lambda rows: [int(one["row"][0]) for one in rows]}
    return run(ctx, [path], options)[0], len(opened)


def test_rows_of_a_memory_mapped_shard_are_sent(ranks, tmp_path):
    np.save(tmp_path / "0.npy", np.arange(20).reshape(20, 1))
    whole = expected_batches([range(20)], 6, 1)
    assert ranks(read_mapped, tmp_path / "0.npy") == [(whole, 1), (whole, 0), (whole, 0)]


def read_with_an_import(ctx, folder):
    def read(shard):
        return map(importlib.import_module("late_samples").Sample, shard)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return run(ctx, numbers([20]), {"global_batch_size": 6, "read": read, "collate_fn": numbers_of})[0]


def test_samples_of_a_class_that_only_the_reader_has_imported(ranks, tmp_path):
    (tmp_path / "late_samples.py").write_text("import collections\nSample = collections.namedtuple('Sample', 'number')")
    assert ranks(read_with_an_import, tmp_path)[0] == expected_batches([range(20)], 6, 1)


def fail_to_read_again(ctx):
    def read(shard):
        if ctx.rank == 1:
            raise OSError("not mounted")
        return read_opaque(shard)

    with pytest.raises(dp.DualplaneError, match=r"(?s)cannot read shard 0 \(range\(0, 9\)\).*not mounted"):
        run(ctx, numbers([9]), {"global_batch_size": 3, "read": read, "collate_fn": numbers_of})


def test_a_shard_that_only_its_second_reader_cannot_read_is_named(ranks):
    ranks(fail_to_read_again)


def open_many_shards(ctx, paths):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(paths), limits[1]))
    try:
        return run(ctx, paths, {"global_batch_size": len(paths), "read": read_lines})[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_splits_than_the_soft_limit_on_open_files(ranks, tmp_path):
    [batches] = at_size(ranks, 1, open_many_shards, write_shards(tmp_path, [3] * 512))
    assert batches == expected_batches(numbers([3] * 512), 512, 512)


def read_tar(path):
    with tarfile.open(path, "r|") as archive:
        for member in archive:
            yield member.name, archive.extractfile(member).read()


def test_tar_shards(ranks, tmp_path):
    samples = []
    for shard, length in enumerate([5, 0, 8]):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(length):
                samples.append((f"{shard}-{number}.bin", os.urandom(100)))
                member = tarfile.TarInfo(samples[-1][0])
                member.size = 100
                archive.addfile(member, io.BytesIO(samples[-1][1]))
    options = {"global_batch_size": 4, "read": read_tar, "collate_fn": list}
    before, state = ranks(run, sorted(tmp_path.iterdir()), options, None, 1)[0]
    after, _ = at_size(ranks, 2, run, sorted(tmp_path.iterdir()), options, state)[0]
    assert flat(before + after) == samples


def run_into_a_bad_shard(ctx, paths, options, good):
    stream = dp.ElasticStream(ctx, paths, **options)
    batches = []
    saved = stream.state_dict()
    for _ in range(2):
        with pytest.raises(dp.DualplaneError, match=r"cannot read shard 6 \(.*part-6.txt\)") as caught:
            for _ in range(100):
                batches += take_steps(ctx, stream, 1)
                saved = stream.state_dict()
        assert len(caught.value.ranks) == 1 and stream.state_dict() == saved
    if ctx.rank == 0:
        paths[6].write_text(good)
    ctx.barrier()
    rest = take_steps(ctx, stream)
    return batches, saved, rest, stream.state_dict()


@pytest.mark.parametrize(
    ("damage", "options"),
    [
        (None, {}),
        ("garbage", {"shuffle_buffer": 1}),
        ("6000\n6001\n6002\n6003\n6004\n6005\nx", {"splits": 4}),
        ("6000\n6001\n6002\n6003\n6004\n6005\nx", {"shuffle_buffer": 2}),
        pytest.param("garbage", {"num_workers": 1}, marks=pytest.mark.long),
    ],
)
def test_an_unreadable_shard_raises_everywhere_and_loses_no_position(ranks, tmp_path, damage, options):
    paths = write_shards(tmp_path)
    options = {"global_batch_size": 3, "read": read_lines} | options
    whole, end = ranks(run, paths, options)[0]
    good = paths[6].read_text()
    paths[6].unlink() if damage is None else paths[6].write_text(damage)
    before, saved, rest, last = ranks(run_into_a_bad_shard, paths, options, good)[0]
    assert before + rest == whole and last == end
    if before:
        assert at_size(ranks, 2, run, paths, options, saved)[0] == (rest, end)


def load_changed(ctx, shards, options, state, variables=None):
    stream = dp.ElasticStream(ctx, shards, **options)
    before = stream.state_dict()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (variables or {}).items():
            patch.setenv(name, value)
        try:
            stream.load_state_dict(state)
        except dp.StateError as error:
            assert stream.state_dict() == before
            return str(error)
    return "loaded"


def test_changed_shards_are_noticed_and_a_moved_copy_is_not(ranks, tmp_path):
    paths = write_shards(tmp_path / "data")
    options = {"global_batch_size": 3, "read": read_lines}
    _, state = ranks(run, paths, options, None, 2)[0]

    def outcome(shards, variables=None, **changes):
        [text] = set(at_size(ranks, 2, load_changed, shards, options | changes, state, variables))
        return text

    assert "is for 7 shards, but it has 6" in outcome(paths[:-1])
    assert "have changed" in outcome(paths[::-1])
    assert "shuffle_buffer=0" in outcome(paths, shuffle_buffer=5)
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    moved = [str(tmp_path / "copy" / path.name) for path in paths]
    assert ranks(run, moved, options, state)[0][0] == ranks(run, paths, options, state)[0][0]
    for text in [paths[6].read_text().replace("6004", "6044"), ""]:
        paths[6].write_text(text)
        assert "changed since its state was saved: shard 6" in outcome(paths)
    assert outcome(paths, {"DUALPLANE_ACCEPT_CHANGED_SHARDS": "1"}) == "loaded"


def test_shards_that_are_no_files_are_known_by_name(ranks):
    options = {"global_batch_size": 2, "read": str.encode}
    urls = ["s3://bucket/train/0.tar", "https://store/1.tar?X-Amz-Signature=abc"]
    _, state = ranks(run, urls, options, None, 1)[0]
    assert ranks(load_changed, [urls[0], urls[1].replace("abc", "def")], options, state) == ["loaded"] * 3
    assert "s3://bucket/test/0.tar" in ranks(load_changed, ["s3://bucket/test/0.tar", urls[1]], options, state)[0]
    for change in [{"turn": 2}, {"finished": [0, 2]}, {"offsets": [0]}, {"splits": 0}, {"epoch": None}]:
        assert "not the state of an ElasticStream" in ranks(load_changed, urls, options, state | change)[0]


def resume_a_shrunken_shard(ctx):
    _, state = run(ctx, ["a"], {"global_batch_size": 3, "read": lambda _: range(20)}, steps=3)
    with pytest.raises(dp.DualplaneError, match=r"(?s)shard 0 \(a\).*at least 9 samples"):
        run(ctx, ["a"], {"global_batch_size": 3, "read": lambda _: range(8)}, state)


def test_a_remote_shard_that_has_shrunk_is_noticed(ranks):
    ranks(resume_a_shrunken_shard)


def make_mistakes(ctx):
    for shards, options, message in [
        ([], {}, "no shards"),
        ("data.txt", {"read": read_lines}, "must be a sequence"),
        ({"a", "b"}, {"read": read_lines}, "must be a sequence"),
        (["a"], {}, "needs read"),
        ([iter([1])], {}, "needs read"),
        *(([[1]], {name: value}, f"ElasticStream.* {name}") for name, value in BAD_OPTIONS.items()),
    ]:
        with pytest.raises(ValueError, match=message):
            dp.ElasticStream(ctx, shards, **{"global_batch_size": 2} | options)
    with pytest.raises(dp.MismatchError, match=r"(?s)shards=<2 with.*sort a glob") as caught:
        dp.ElasticStream(ctx, ["a/0", "b/0"][:: -1 if ctx.rank == 1 else 1], read=read_lines, global_batch_size=2)
    assert caught.value.ranks == (1,)
    with pytest.raises(dp.MismatchError, match="seed=2"):
        dp.ElasticStream(ctx, [[1]], global_batch_size=2, seed=ctx.rank)
    with pytest.raises(ValueError if ctx.rank == 1 else dp.DualplaneError, match="no shards"):
        dp.ElasticStream(ctx, [] if ctx.rank == 1 else [[1]], global_batch_size=2)
    with pytest.raises(dp.DualplaneError, match="read must yield"):
        list(dp.ElasticStream(ctx, [0], read=lambda _: {"text": "a"}, global_batch_size=2))
    stream = dp.ElasticStream(ctx, numbers([4]), global_batch_size=3, shuffle=False, drop_last=False)
    other = dp.ElasticStream(ctx, numbers([5]), global_batch_size=3)
    for call in (ctx.barrier, lambda: ctx.all_gather([1.0, 2.0]), lambda: ctx.all_reduce({"loss": 1})):
        with pytest.raises(dp.MismatchError, match=None if ctx.rank else "Every rank must iterate"):
            call() if ctx.rank else list(stream)
    with pytest.raises(dp.MismatchError, match="the same stream"):
        list(stream if ctx.rank else other)
    with pytest.raises(TypeError, match="len"):
        len(stream)
    with pytest.raises(ValueError, match=r"does not read stream\.weight"):
        list(stream)


BAD_OPTIONS = {"global_batch_size": 0, "splits": 0, "shuffle_buffer": -1, "read": 1, "count": 1, "shuffle": True}
BAD_OPTIONS |= {"batch_size": 2, "drop_last": True, "pad": False, "max_batch_size": 0.5, "collate_fn": 1}


def test_mistakes_are_named(ranks):
    ranks(make_mistakes)


def use_loops(ctx):
    opened = []

    def read(shard):
        opened.append(shard)
        return shard

    stream = dp.ElasticStream(ctx, numbers([6, 6]), read=read, global_batch_size=4)
    twin = copy.copy(stream)
    peeked = next(iter(stream)).tolist()
    whole = [batch.tolist() for batch in stream]
    assert whole[0] == peeked and len(whole) == 3 and (stream.epoch, twin.epoch) == (1, 0)
    opened.clear()
    assert [batch.tolist() for _ in range(3) for batch in itertools.islice(stream, 1)] == whole
    assert len(opened) == 1 and stream.epoch == 2  # a new loop goes on with the open shard
    for _ in twin:
        last = twin.state_dict()
    stream.load_state_dict(last)
    assert (stream.epoch, list(stream), stream.epoch) == (0, [], 1)


def test_peeks_breaks_and_copies_are_as_in_a_loader(ranks):
    at_size(ranks, 2, use_loops)


def roll_back_from_different_batches(ctx):
    whole = expected_batches(numbers([900, 700, 800]), 6, 3)
    stream = dp.ElasticStream(ctx, numbers([900, 700, 800]), global_batch_size=6)
    take_steps(ctx, stream, 200)
    saved = stream.state_dict()
    batches = iter(stream)
    next(batches)
    while not stream._source._feed._batches:  # until the next one needs no collective
        next(batches)
    later = stream.state_dict()
    if ctx.rank == 1:
        next(batches)
    stream.load_state_dict(later)
    assert take_steps(ctx, stream) == whole[later["position"] // 6 :]
    stream.load_state_dict(saved if ctx.rank else later)
    with pytest.raises(dp.MismatchError, match="the position of an ElasticStream"):
        take_steps(ctx, stream)


def test_ranks_that_were_at_different_batches_go_on_together(ranks):
    ranks(roll_back_from_different_batches)


def fail_in_a_worker(ctx):
    stream = dp.ElasticStream(ctx, [[1, 2], [3, lambda: 4]], global_batch_size=2, num_workers=1)
    with pytest.raises(Exception, match=r"(?i)pickle|local object") as caught:
        list(stream)
    return getattr(caught.value, "ranks", "own")


def test_a_workers_error_is_raised_on_every_rank(ranks):
    assert at_size(ranks, 2, fail_in_a_worker) == [(1,), "own"]


def most_samples_alive(ctx, nbytes, steps):
    alive = weakref.WeakValueDictionary()

    def read(_):
        for number in itertools.count():
            alive[number] = sample = np.empty(nbytes, np.uint8)
            yield sample

    stream = dp.ElasticStream(ctx, [0], read=read, global_batch_size=50, shuffle_buffer=100, collate_fn=len)
    sizes = [(len(alive), len(repr(stream.state_dict()))) for _ in itertools.islice(stream, steps)]
    assert sizes[-1][1] - sizes[0][1] < 10
    return max(sizes)[0]


def test_memory_and_the_state_do_not_grow_with_an_endless_shard(ranks):
    assert at_size(ranks, 1, most_samples_alive, 8, 800)[0] < 16384 + 400
    assert at_size(ranks, 1, most_samples_alive, 1 << 20, 20)[0] < 400


def drop_a_stream(ctx):
    gc.disable()
    try:
        others = set(multiprocessing.active_children())
        stream = dp.ElasticStream(ctx, [range(10**9)], global_batch_size=2, num_workers=1)
        next(iter(stream))
        assert len(set(multiprocessing.active_children()) - others) == 1
        del stream
        assert set(multiprocessing.active_children()) <= others
    finally:
        gc.enable()


def test_workers_end_without_the_garbage_collector(ranks):
    at_size(ranks, 1, drop_a_stream)


def collect_a_stream(ctx):
    cycle = [dp.ElasticStream(ctx, [range(10**9)], global_batch_size=2, num_workers=1)]
    cycle.append(cycle)
    others = set(multiprocessing.active_children())
    next(iter(cycle[0]))
    [worker] = set(multiprocessing.active_children()) - others
    with pytest.MonkeyPatch.context() as patch:
        ended = []
        patch.setattr(worker, "terminate", lambda: ended.append("by force") or type(worker).terminate(worker))
        del cycle
        gc.collect()
    return ended, worker.is_alive()


def test_workers_that_the_garbage_collector_frees_are_told_to_end(ranks):
    assert at_size(ranks, 1, collect_a_stream) == [([], False)]


def read_at_own_pace(slow_rank, shard):
    for sample in shard:
        time.sleep(0.002 * (int(os.environ["RANK"]) == slow_rank))
        yield sample


def test_a_slow_rank_changes_nothing(ranks):
    options = {"global_batch_size": 4, "read": functools.partial(read_at_own_pace, 1)}
    assert ranks(run, numbers([90, 20, 60]), options)[0][0] == expected_batches(numbers([90, 20, 60]), 4, 3)


def pack_all_kinds(ctx):
    tensors = [torch.arange(6).view(2, 3).t(), torch.tensor(True), torch.empty(0, 2), torch.rand(3).bfloat16()]
    tensors += [torch.rand(70_000), torch.rand(2, dtype=torch.cfloat).conj(), torch.eye(2).to_sparse()]
    tensors += [torch.rand(2, requires_grad=True)]
    arrays = [np.arange(3), np.array(2.0), np.array(["a"]), np.ones((300, 300)), np.arange(2, dtype=">i4"), np.ones(0)]
    got_tensors, got_arrays, rest = unpack(pack((tensors * 2, arrays * 2, {"text": "x", "list": [None]})))
    for got, sent in zip(got_tensors, tensors * 2, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert got.requires_grad == sent.requires_grad
    for got, sent in zip(got_arrays, arrays * 2, strict=True):
        assert type(got) is np.ndarray and got.dtype.kind == sent.dtype.kind and np.array_equal(got, sent)
    assert rest == {"text": "x", "list": [None]}


def test_samples_leave_a_worker_unchanged(ranks):
    at_size(ranks, 1, pack_all_kinds)
