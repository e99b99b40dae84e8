"""Checkpoints in a bucket of a real S3 server."""

import contextlib
import io
import os
import signal
import sys
import threading
import time
import traceback

import psutil
import pytest
import torch

import dualplane as dp
from dualplane.cli import main
from dualplane.context import communicator_of
from dualplane.elastic.commit.saving import rescue
from dualplane.elastic.disk import lease
from dualplane.elastic.storage import clients, requests
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from tests.elastic.damage import FIXTURE
from tests.elastic.storage.support import KEY, SECRET, report, request, set_rules
from tests.elastic.support import advance, commit_to, count_to, counter, die, logged, names, resumed, run_alone
from tests.support.failures import until
from tests.support.torchrun import Job

pytestmark = pytest.mark.long

SMALL_PART = 1 << 16
LARGE = 20_000  # Elements of a counter whose file has three such parts.


def alone(fn, *args):
    """In a process of its own."""
    [outcome] = run_ranks(fn, 1, *args)
    if outcome.error is not None:
        raise outcome.error
    assert outcome.exitcode == 0
    return outcome.result


def forked(call):
    """A small number, from a child such as a DataLoader's worker."""
    if (child := os.fork()) == 0:
        try:
            os._exit(call())
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def hurry():
    requests.ATTEMPT_SECONDS = 10
    requests.RETRY_SECONDS = 0
    lease.RENEWAL_SECONDS = 0.35  # The server's times are whole seconds.
    lease.EXPIRY_SECONDS = 1
    lease._ENDING_SECONDS = 0.2


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        return main(list(words)), out.getvalue()


def _train(ctx, url):
    state = commit_to(ctx, url, 4, every=2, keep=2)
    for _ in range(2):
        advance(ctx, state)
        saved = state.save("best")
    advance(ctx, state)
    state.commit()
    return saved


def _resume_and_read(ctx, url, local):
    found = count_to(ctx, 0, url)
    fork = counter(ctx, local)
    assert fork.sync(start_from=f"{url}/best").commits == fork.n == 6
    if ctx.rank == 0:
        assert dp.load_checkpoint(f"simplecache::{url}/")["own"] == [(rank, 7) for rank in range(3)]
        code, text = command("inspect", url)
        assert code == 0 and text.count("checksums ok") == 3
        assert forked(lambda: dp.load_checkpoint(url)["n"]) == 7
    return found


def test_a_run_is_written_pruned_resumed_and_read(cluster, bucket, tmp_path):
    assert cluster.run(_train, "aab", bucket.url) == [f"{bucket.url}/best"] * 3
    assert bucket.listing() == ["best", *names(6, 7)] and len(bucket.files()) == 7
    seen = [line for line in report()["seen"] if line.startswith(f"PUT /{bucket.name}/run/{names(7)[0]}")]
    assert seen[0].endswith(".safetensors?") and seen[-1].endswith("manifest.json?")
    assert not any(word.encode() in bucket.call("GET", key) for key in bucket.files() for word in (KEY, SECRET))
    cluster.lose()
    assert resumed(cluster.run(_resume_and_read, "ccd", bucket.url, tmp_path)) == [("disk", 7)] * 3


def _sharded(ctx, url, ending):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (ctx.world_size,))
    rows, ballast = torch.arange(6.0).chunk(ctx.world_size)[ctx.rank].clone(), torch.ones(600_000 // ctx.world_size)
    items = {name: DTensor.from_local(one, mesh, [Shard(0)]) for name, one in (("rows", rows), ("ballast", ballast))}
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(url, keep=1))
    start = state.sync().commits
    for call in (state.save, state.commit):
        rows += 10
        call()
    if ending == "kill":
        communicator_of(ctx).closers.clear()
        ctx.barrier()
        die()
    return start, rows.tolist()


def _read_counting(url, item):
    before = report()["sent"]
    return dp.load_checkpoint(url, items=[item])[item], report()["sent"] - before


def _release(launches):
    return [rescue.release(launch) for launch in launches]


def test_supervisors_write_killed_hosts_shards_which_resume_at_another_size(cluster, bucket):
    cluster.attempt(_sharded, "aab", bucket.url, "kill", device="cpu")
    assert bucket.listing() == names(1)
    assert alone(_release, [cluster.launch(host) for host in "ba"]) == [[], []]
    assert bucket.listing() == names(2) and len(bucket.files("commit")) == 5
    assert cluster.run(_sharded, "cd", bucket.url, None, device="cpu") == [(2, [40, 41, 42]), (2, [43, 44, 45])]
    rows, nbytes = alone(_read_counting, bucket.url, "rows")
    assert rows.tolist() == [40, 41, 42, 43, 44, 45] and nbytes < 200_000


def _killed_in_an_upload(ctx, url, first):
    clients.PART_BYTES = SMALL_PART
    state = counter(ctx, url, size=LARGE)
    start = state.sync().commits
    while state.n < first - 1:
        advance(ctx, state)
        state.save()
    faults = report()["faults"]
    set_rules({"match": "partNumber=2", "stall": True})
    threading.Thread(target=lambda: (until(lambda: report()["faults"] > faults, 30), die())).start()
    advance(ctx, state)
    assert start == 0
    state.save()


def test_kills_in_mid_upload_leave_no_checkpoint_no_obstacle_and_no_parts(cluster, bucket):
    for first in (1, 2):  # The second start is fresh, beside the first's draft.
        cluster.lose()
        assert cluster.attempt(_killed_in_an_upload, "a", bucket.url, first)[0].exitcode == -signal.SIGKILL
        set_rules()
        assert [key.partition("/")[0] for key in bucket.uploads()] == names(first)
    assert [key for key in bucket.files() if "manifest" in key] == [f"{names(1)[0]}/manifest.json"]
    assert resumed(cluster.run(count_to, "b", 3, bucket.url, {"size": LARGE})) == [("disk", 2)]  # It adopts a's.
    assert bucket.listing() == names(1, 2, 3) and bucket.uploads() == []


def _signalled(ctx, url, last, number):
    _state = commit_to(ctx, url, last)
    die(number)
    time.sleep(30)


def _killed_alone(url, last):
    del os.environ["DUALPLANE_LAUNCH"]
    with dp.CommContext(device="cpu") as ctx:
        _signalled(ctx, url, last, signal.SIGKILL)


def _sweep_from_elsewhere_and_here():
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    os.environ["AWS_ENDPOINT_URL"] = endpoint.replace("127.0.0.1", "localhost")
    with logged() as messages:
        rescue.sweep()
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    rescue.sweep()
    return messages


AT_EXIT = """
import sys, time, dualplane as dp
ctx = dp.CommContext(device="cpu")
state = dp.State(ctx, {"n": 0}, checkpoints=dp.Checkpoints(sys.argv[1]))
state.sync(strict=False)
state.commit()
import os; os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
"""


def test_a_signal_a_sweep_and_pythons_exit_each_write_the_last_commit(cluster, bucket):
    assert cluster.attempt(_signalled, "a", bucket.url, 3, signal.SIGTERM)[0].exitcode == -signal.SIGTERM
    assert bucket.listing() == names(3) and not bucket.files(".owner")
    run_ranks(_killed_alone, 1, bucket.url, 5)
    [warning] = alone(_sweep_from_elsewhere_and_here)
    assert "another endpoint" in warning and bucket.listing() == names(3, 5)
    with Job([sys.executable, "-c", AT_EXIT, bucket.url]) as job:  # It has to resolve a name as it exits.
        finished = job.wait(60)
    assert bucket.listing() == names(3, 5, 6), finished


def _through_faults(ctx, url):
    clients.PART_BYTES = SMALL_PART
    requests.ATTEMPT_SECONDS = 2
    requests._FIRST_PAUSE = 0.01
    requests._LONGEST_PAUSE = 0.02
    set_rules(
        {"match": "POST.*uploadId", "after": True, "times": 1},  # It is done, and the reply is lost.
        {"match": "PUT.*manifest", "stall": True, "times": 1},
        {"every": 7, "status": 503, "code": "SlowDown"},
        {"every": 11, "status": 500},
        {"every": 13, "status": 429, "code": "TooManyRequests"},
        {"every": 17, "status": 502, "code": ""},
    )
    state = counter(ctx, url, size=LARGE, keep=1)
    state.sync()
    for _ in range(2):
        advance(ctx, state)
        state.save()
    assert dp.load_checkpoint(url)["a"].eq(2).all()

    hurry()
    set_rules({"match": "PUT", "status": 503, "code": "SlowDown"})
    advance(ctx, state)
    with pytest.raises(dp.StateError, match=r"commit 3 could not be written.*HTTP 503 SlowDown.*still in memory"):
        state.save()
    set_rules()
    advance(ctx, state)
    state.commit()


def _meet_an_outage(ctx, url):
    hurry()
    for pattern in ("GET.*00000004/manifest", "GET.*00000004/state", "HEAD.*00000004", "GET.*prefix=run.*commit-"):
        set_rules({"match": pattern})
        for read in (counter(ctx, url, size=LARGE).sync, lambda: dp.load_checkpoint(url)):
            with pytest.raises(dp.StateError, match=r"keeps failing \(HTTP 500"):
                read()
    set_rules()
    return counter(ctx, url, size=LARGE).sync().commits


def test_throttling_errors_and_stalls_are_outlasted_and_an_outage_is_no_damage(cluster, bucket):
    faults = report()["faults"]
    cluster.run(_through_faults, "a", bucket.url)
    assert report()["faults"] > faults + 30 and bucket.listing() == names(4) and bucket.uploads() == []
    assert cluster.run(_meet_an_outage, "b", bucket.url) == [4]


def _refusal(ctx, url):
    with logged() as messages, pytest.raises(dp.StateError) as caught:
        counter(ctx, url).sync()
    text = "".join(traceback.format_exception(caught.value))
    assert KEY not in text + "".join(messages) and SECRET not in text and "Signature=" not in text
    return str(caught.value)


def _be_refused(ctx, url):
    hurry()
    found = [_refusal(ctx, "s3://test-missing/run")]
    if ctx.rank == 1:
        os.environ["AWS_ACCESS_KEY_ID"] = f"{KEY}WRONG"
        set_rules({"key": "WRONG", "status": 403, "code": "InvalidAccessKeyId"})
    found.append(_refusal(ctx, url))
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    found.append(_refusal(ctx, url))
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    if ctx.rank == 0:
        set_rules({"match": "^PUT", "status": 403, "code": "AccessDenied"})
    return [*found, _refusal(ctx, url)]


def test_a_missing_bucket_and_bad_credentials_raise_at_the_first_sync_on_every_rank(cluster, bucket):
    first, second = cluster.run(_be_refused, "aa", bucket.url)
    assert first == second
    assert "the bucket of s3://test-missing/run does not exist" in first[0]
    assert f"on rank 1: access to {bucket.url} is denied (HTTP 403 InvalidAccessKeyId)" in first[1]
    assert "is denied (NoCredentialsError)" in first[2]
    assert f"cannot be written to {bucket.url}" in first[3]
    assert b"test-missing" not in request("GET", "") and bucket.files() == []


def _meet_traces(bucket):
    def refused(message):
        with pytest.raises(dp.StateError, match=message):
            run_alone(0, bucket.url)

    del os.environ["DUALPLANE_LAUNCH"]  # So that each run frees its memory.
    old = io.BytesIO()
    torch.save({}, old)
    bucket.call("PUT", "logs/latest", old.getvalue())
    refused("latest is saved work")
    with pytest.raises(dp.StateError, match="latest is a file"):
        run_alone(0, f"{bucket.url}/logs/latest")
    bucket.call("DELETE", "logs/latest")
    set_rules({"match": r"/run\?", "status": 403, "code": "AccessDenied"})  # The rights are to `run/*` alone.
    for file in FIXTURE.glob("*.safetensors"):
        bucket.call("PUT", f"{FIXTURE.name}/{file.name}", file.read_bytes())
    refused("none of it is usable")
    bucket.call("PUT", f"{FIXTURE.name}/manifest.json", (FIXTURE / "manifest.json").read_bytes())
    assert dp.load_checkpoint(bucket.url, items=["own", "table"])["own"] == ["rank 0", "rank 1"]
    for key in bucket.files():
        bucket.call("DELETE", key)

    bucket.fill([f"a{number}.log" for number in range(1050)])  # They are listed before any checkpoint.
    assert run_alone(3, bucket.url, every=1, keep=2)["source"] == "fresh"
    assert bucket.listing()[1050:] == names(2, 3)
    [key] = bucket.files(f"{names(3)[0]}/state")
    bucket.call("PUT", key, bucket.call("GET", key)[:-1] + b"?")
    result = run_alone(0, bucket.url)
    assert result["commits"] == 2 and "does not match its checksum" in result["log"][0]
    assert command("inspect", bucket.url)[0] == 1


def test_traces_long_listings_damage_and_the_first_format(bucket):
    alone(_meet_traces, bucket)


def _hold(ctx, url, path):
    """A job on another host, whose manifest of commit 2 is refused until it has been given up for dead."""
    hurry()
    requests.RETRY_SECONDS = 60
    lifetime.machine = lambda: "elsewhere"
    os.environ["AWS_ACCESS_KEY_ID"] = "FIRST"
    state = commit_to(ctx, url, 0, keep=1)
    advance(ctx, state)
    state.save("best")
    (path / "holding").touch()
    until((path / "go").exists, 60)
    set_rules({"key": "FIRST", "match": "^PUT.*(manifest|pulse)", "status": 503})
    advance(ctx, state)
    state.save("best")


def _succeed(ctx, url, path):
    with pytest.raises(dp.StateError, match="held by a live job"):
        counter(ctx, url).sync()
    hurry()
    (path / "go").touch()
    until(lambda: any(".draft-2" in line and url[5:] in line for line in report()["seen"]), 30)
    time.sleep(1.2)  # Its last renewal is over.
    state = commit_to(ctx, url, 8)
    state.save("best")
    set_rules()
    until((path / "over").exists, 30)
    return state.commits, dp.load_checkpoint(f"{url}/best")["n"]


def test_two_jobs_on_one_prefix(cluster, bucket, tmp_path):
    outcomes = []

    def first():
        outcomes.extend(cluster.attempt(_hold, "a", bucket.url, tmp_path))
        (tmp_path / "over").touch()

    thread = threading.Thread(target=first)
    thread.start()
    try:
        until((tmp_path / "holding").exists, 60)
        assert cluster.run(_succeed, "b", bucket.url, tmp_path) == [(9, 8)]
    finally:
        (tmp_path / "go").touch()
        thread.join()
    assert "taken the directory over" in str(outcomes[0].error)
    assert len(bucket.files("best")) == 2 and bucket.listing()[-1] == names(9)[0]


def _fail_to_let_go(url):
    hurry()
    set_rules({"match": "^DELETE.*owner", "status": 503})
    run_alone(1, url)
    set_rules()
    return forked(lambda: run_alone(0, url)["commits"])


def test_a_claim_that_a_running_process_could_not_delete_expires(bucket):
    assert alone(_fail_to_let_go, bucket.url) == 1 and bucket.files(".owner") == []


def growth(call):
    """By how many bytes this process's own memory rises, at most, during a call."""

    def used():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    start, most = used(), 0
    thread = threading.Thread(target=call)
    thread.start()
    while thread.is_alive():
        most = max(most, used() - start)
        time.sleep(0.002)
    return most


def _move_much(ctx, url, out):
    items = {"model": torch.nn.Linear(300, 300), "ballast": torch.ones(32 << 20)}
    clients.PART_BYTES = 5 << 20
    items["optimizer"] = torch.optim.SGD(items["model"].parameters())
    state = dp.State(ctx, items, checkpoints=dp.Checkpoints(url))
    state.sync()
    state.commit()
    codes = []
    upload = growth(lambda: state._runtime.saver._writer.write_last())
    download = growth(lambda: codes.append(command("inspect", url)[0]))
    model, nbytes = _read_counting(url, "model")
    assert torch.equal(model["weight"], items["model"].weight) and nbytes < 1 << 20
    assert _read_counting(url, "optimizer")[1] < 1 << 20
    before = report()["sent"]
    assert [*codes, command("export", url, out)[0]] == [0, 0] and report()["sent"] - before < 1 << 20
    return upload, download


def test_128_mb_move_in_bounded_memory_and_a_reader_takes_only_its_ranges(cluster, bucket, tmp_path):
    [(upload, download)] = cluster.run(_move_much, "a", bucket.url, str(tmp_path), device="cpu")
    assert upload < 80 << 20 and download < 80 << 20
