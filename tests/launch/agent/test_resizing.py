"""Real agents join and leave a job, each on a host with its own memory. Each job holds many checks, as it is slow."""

import signal
import sys
import time

import pytest

from tests.support.cluster import Cluster, shake

pytestmark = [pytest.mark.long, pytest.mark.netns, pytest.mark.timeout(300)]

QUICKLY = "--rdzv-conf=last_call_timeout=1"
WRAPPED = ["--no-python", "sh", "-c", '"$0" "$@"; exit', sys.executable]  # The shell dies first, at SIGTERM.


def test_hosts_come_and_go_with_no_step_or_restart_used_and_no_disk(tmp_path):
    flags = ["--nnodes=1:2", "--max-restarts=0", QUICKLY]
    with Cluster(tmp_path, 3, flags, ["sharded", "no-disk", "no-mirror"]) as cluster:
        cluster.start(1)
        cluster.await_members(1)
        script = cluster.last_start(1)["script"]
        cluster.start(2)
        cluster.await_members(1, 2)
        assert cluster.last_start(1)["script"] == script and cluster.last_start(2)["source"] == "peer"

        script = cluster.last_start(2)["script"]
        cluster.start(3)
        cluster.until(lambda: "waits as a spare" in cluster.jobs[3].output)
        spares = cluster.net[3].pids()
        cluster.terminate(1)
        cluster.await_members(2, 3)
        assert cluster.jobs[1].wait().returncode == 128 + signal.SIGTERM
        assert "it has handed over" in cluster.jobs[1].output
        assert cluster.net[1].pids() == [] and list(cluster.net[1].shm.iterdir()) == []
        assert (cluster.last_start(2)["rank"], cluster.last_start(2)["script"]) == (0, script)
        assert int(cluster.last_start(3)["script"]) in spares

        cluster.terminate(2, everything=True)
        cluster.await_members(3)
        cluster.finish()
        assert cluster.repeated_steps() == 0
        assert all("Traceback" not in job.output for job in cluster.jobs.values())


def test_a_job_outlives_a_partition_a_faulty_host_and_a_lost_one(tmp_path):
    flags = ["--nnodes=1:3", "--max-restarts=0"]
    with Cluster(tmp_path, 2, flags, ["sharded", "shared-disk"], trains=True) as cluster:
        cluster.start(0, 1, 2)
        cluster.await_members(0, 1, 2)
        script = cluster.last_start(0)["script"]

        cluster.net.partition([1], [0, 2])
        cluster.await_members(0, 2)
        assert "cut off from the rendezvous" in cluster.jobs[1].output
        cluster.net.heal()
        cluster.await_members(0, 1, 2)

        (tmp_path / "host2 is faulty").touch()
        cluster.await_members(0, 1)
        benched = time.monotonic()
        (tmp_path / "host2 is faulty").unlink()
        assert "stays out of the job for 10 s" in cluster.jobs[2].output
        cluster.net.vanish(1)
        cluster.await_members(0, 2)
        assert cluster.last_start(2)["time"] > benched + 5
        assert (cluster.last_start(0)["script"], cluster.last_start(0)["restarts"]) == (script, 0)
        assert "disk" not in {start["source"] for start in cluster.journal.read(resumed=...)}
        cluster.finish()


@pytest.mark.parametrize(
    ("kind", "flags", "options"),
    [("plain", WRAPPED, ["no-disk", "exits-at-sigterm"]), ("drop-in", ["--drop-in"], []), ("reads-size", [], [])],
    ids=["plain", "drop-in", "reads-size"],
)
def test_other_scripts_resize_at_a_commit_too(tmp_path, kind, flags, options):
    flags = ["--nnodes=1:2", "--max-restarts=0", QUICKLY, f"--log-dir={tmp_path}/logs", *flags]
    with Cluster(tmp_path, 2, flags, [kind, *options]) as cluster:
        cluster.start(1)
        cluster.await_members(1)
        script = cluster.last_start(1)["script"]
        cluster.start(2)
        cluster.await_members(1, 2)
        assert (cluster.last_start(1)["script"] == script) == (kind == "drop-in")
        assert ("has read WORLD_SIZE" in cluster.jobs[1].output) == (kind == "reads-size")
        assert bool(list(tmp_path.glob("logs/*/attempt_0.1"))) == (kind != "drop-in")  # The first start's are kept.
        cluster.terminate(1)
        cluster.await_members(2)
        cluster.finish()
        assert cluster.repeated_steps() == 0


def test_random_joins_leaves_and_kills_on_slow_links(tmp_path):
    options = ["sharded", "shared-disk"]
    with Cluster(tmp_path, 3, ["--nnodes=1:2"], options, env={"DUALPLANE_HOST_TIMEOUT": "3"}, delay_ms=1) as cluster:
        cluster.start(1, 2)
        cluster.await_members(1, 2)
        assert len(shake(cluster, events=6, seed=1, most=2)) > 2
        cluster.finish()
