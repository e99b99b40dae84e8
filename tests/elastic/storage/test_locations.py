"""URLs, file systems other than S3, and mounts that can do little."""

import contextlib
import errno
import fcntl
import os
import secrets
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

import dualplane as dp
from dualplane.cli import main
from dualplane.elastic import probe
from dualplane.elastic.disk import lease
from dualplane.elastic.storage import files, requests, url
from tests.elastic.damage import FIXTURE
from tests.elastic.support import advance, commit_to, counter, listing, names, refusing, run_alone
from tests.support.failures import until


@pytest.mark.parametrize(
    "given",
    [
        "s3://key:hunter2@bucket/run",
        "s3://key:with/hunter2@bucket/run",
        "s3://hunter2@bucket/run",
        "s3://bucket/run?X-Amz-Signature=hunter2",
        "simplecache::s3://key:hunter2@bucket/run",
        "zip://run::s3://hunter2@bucket/run.zip",
        "hunter2://bucket/run",
        Path("s3://key:hunter2@bucket/run"),
        Path("/cwd/s3://key:hunter2@bucket/run"),
        b"s3://key:hunter2@bucket/run",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(ctx, capsys, given):
    calls = [
        dp.Checkpoints,
        lambda one: dp.State(ctx, {}, checkpoints=one),
        lambda one: counter(ctx).sync(start_from=one),
    ]
    for call in calls + [dp.load_checkpoint] * isinstance(given, str):
        with pytest.raises(ValueError, match="URL") as caught:
            call(given)
        assert "hunter2" not in str(caught.value)
    if isinstance(given, str):
        assert main(["inspect", given]) == 1 and "hunter2" not in "".join(capsys.readouterr())


def test_spellings_of_one_place_are_one(tmp_path):
    assert {str(url.parse(one)) for one in ("s3a://b/r/", "s3://b//r", "filecache::s3://b/r")} == {"s3://b/r"}
    assert url.parse(f"file://{tmp_path}") == tmp_path
    for plain in ("abfs://container@account/run", "hf://datasets/a/b@main/run", "zip://run::s3://b/a.zip"):
        assert str(url.parse(plain)) == plain and url.of_text(plain) == url.parse(plain)
    with pytest.raises(dp.StateError, match="unknown:// URLs need a package"):  # As another job's sweep may find.
        url.of_text("unknown://bucket/a?b").exists()


def _lack_the_packages(ctx):
    sys.modules.update(s3fs=None, gcsfs=None)
    for protocol, extra in (("s3", "s3"), ("gs", "gcs")):
        with pytest.raises(dp.StateError, match=rf"pip install 'dualplane\[{extra}\]'"):
            counter(ctx, f"{protocol}://bucket/run").sync()


def test_a_missing_package_names_its_extra(cluster):
    cluster.run(_lack_the_packages, "a")


def test_any_fsspec_file_system_will_do(tmp_path):
    place = f"memory://{secrets.token_hex(4)}/run"
    run_alone(3, place, every=1, keep=2)
    assert run_alone(4, place, keep=2)["commits"] == 3
    with dp.CommContext(device="cpu") as ctx, pytest.raises(ValueError, match="cannot name a checkpoint in a URL"):
        counter(ctx, place).save("best?")
    found = url.parse(place)
    assert sorted(found.client.entries(place)) == ["DUALPLANE_RUN.json", *names(3, 4)]
    assert dp.load_checkpoint(place, items=["a"])["a"].eq(4).all()
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        for file in FIXTURE.iterdir():
            archive.write(file, f"run/{FIXTURE.name}/{file.name}")
    assert dp.load_checkpoint(f"zip://run::file://{tmp_path}/run.zip")["own"] == ["rank 0", "rank 1"]


def test_a_part_that_arrives_after_its_download_has_failed_goes_nowhere(monkeypatch):
    def read_range(_, start, end):
        if start == 0:
            raise FileNotFoundError
        late.append(threading.current_thread())
        is_over.wait(10)
        return b"late"

    late, is_over = [], threading.Event()
    monkeypatch.setattr(url.Url, "read_range", read_range)
    with pytest.raises(FileNotFoundError), files.scratch_file(1) as copy:
        files.download(url.parse("memory://run/file"), [(0, 4), (8, 12)], copy)
    with files.scratch_file(1) as other:  # It gets the same descriptor.
        until(lambda: late, 10)
        is_over.set()
        late[0].join()
        assert other.read_bytes() == b""


def test_a_large_manifest_gets_the_time_that_its_size_needs(monkeypatch):
    def slowly(*args):
        time.sleep(0.3)
        return cat_file(*args)

    file = url.parse(f"memory://{secrets.token_hex(4)}/manifest.json")
    files.put(file, bytes(4 << 20))
    cat_file = file.client._fs.cat_file
    monkeypatch.setattr(file.client._fs, "cat_file", slowly)
    monkeypatch.setattr(file.client, "_turn", contextlib.nullcontext())
    monkeypatch.setattr(requests, "ATTEMPT_SECONDS", 0.01)
    assert len(file.read_bytes()) == 4 << 20


def test_verify_keeps_away_from_a_url(tmp_path, monkeypatch):
    monkeypatch.setenv(probe.VARIABLE, str(tmp_path))
    directory = dp.Checkpoints("s3://bucket/run")._settings.directory
    assert (
        directory.is_relative_to(tmp_path) and probe.redirect(url.parse("s3://bucket/run/best")) == directory / "best"
    )
    assert probe.redirect(url.parse("s3://bucket/base")) == url.parse("s3://bucket/base")


def _on_a_mount(ctx, path):
    def refuse_here(call):
        def guarded(target, *args, **options):
            where = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)
            return (refusing(errno.ENOSYS) if str(path) in where else call)(target, *args, **options)

        return guarded

    for owner, name in ((os, "rename"), (os, "replace"), (os, "utime"), (os, "link"), (fcntl, "flock")):
        setattr(owner, name, refuse_here(getattr(owner, name)))
    lease.RENEWAL_SECONDS = 0.01
    state = commit_to(ctx, path, 3, every=1, keep=1)
    for _ in range(2):
        advance(ctx, state)
        state.save("best")
    time.sleep(0.05)
    return any(name.endswith(".pulse") for name in os.listdir(path))


def test_a_mount_needs_no_rename_and_no_lock(cluster, tmp_path):
    assert cluster.run(_on_a_mount, "ab", tmp_path)[0]
    assert listing(tmp_path) == ["best", *names(5)] and len(listing(tmp_path / "best")) == 2
    assert dp.load_checkpoint(tmp_path / "best")["n"] == run_alone(0, tmp_path)["commits"] == 5
