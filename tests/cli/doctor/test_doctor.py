"""`dualplane doctor` passes a sound job, and names the fix for an unsound one."""

import contextlib
import io
import json
import os
import re
import time

import pytest
import torch

import dualplane as dp
from dualplane.cli import doctor as cli_doctor
from dualplane.cli import main
from dualplane.cli.doctor import gpu_checks, speeds
from dualplane.cli.doctor.check_runner import CheckRunner
from dualplane.cli.doctor.diagnosis import Facts, diagnose
from dualplane.config import SIZES
from dualplane.ddp.traffic import GradientTraffic
from dualplane.elastic.commit.abort_guard import AbortGuard
from dualplane.elastic.restore.recovery import Recovery
from dualplane.system import lifetime
from dualplane.testing._processes import run_ranks
from dualplane.transport.nccl import NcclTransport
from tests.support.gpu import SHARING_A_GPU, short_timeout
from tests.support.hosts import Network
from tests.support.torchrun import free_port, run_torchrun


def doctor(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(["doctor", *flags]), output.getvalue()


def doctor_on(hosts, interfaces):
    rank = int(os.environ["RANK"])
    hosts[rank].enter()
    os.environ.update(MASTER_ADDR=hosts[0].address, TORCHELASTIC_USE_AGENT_STORE="False")
    os.environ.update(GLOO_SOCKET_IFNAME=interfaces[rank], CUDA_VISIBLE_DEVICES="", DUALPLANE_DATA_BACKEND="gloo")
    return doctor("--json")


def report_of(outcomes):
    """The one exit code of all ranks, and the report that rank 0 alone has printed."""
    assert [outcome.error for outcome in outcomes] == [None] * len(outcomes)
    [code] = {outcome.result[0] for outcome in outcomes}
    return code, json.loads("".join(outcome.result[1] for outcome in outcomes))


@pytest.mark.long
def test_alone():
    threads = torch.get_num_threads()
    code, text = doctor()
    assert code == 0 and text.endswith("A job can run here.\n")
    assert all(part in text for part in (torch.__version__, "shm", "two processes", "latency", "GB/s"))
    assert torch.get_num_threads() == threads


@pytest.mark.long
@pytest.mark.netns
def test_on_two_hosts():
    with Network(2, shm_size="64m") as net:
        hosts = [net[0], net[0], net[1]]
        code, report = report_of(run_ranks(doctor_on, 3, hosts, ["eth0"] * 3))
        assert (code, report["ok"]) == (0, True)
        assert [(rank["host"], rank["address"]) for rank in report["ranks"]] == [(h.name, h.address) for h in hosts]
        assert [rank["planes"]["control"] for rank in report["ranks"]] == ["shm+gloo", "shm+gloo", "gloo"]
        assert report["speeds"]["latency_us"] > 0 and report["speeds"]["bandwidth_gb_s"]["cpu broadcast"] > 0
        [finding] = report["findings"]
        assert (finding["check"], finding["severity"]) == ("shm", "warning") and "--shm-size" in finding["fix"]

        for wrong in ("lo", "eth9"):
            code, report = report_of(run_ranks(doctor_on, 2, net.hosts, ["eth0", wrong]))
            finding = report["findings"][0]
            assert (code, report["ok"], finding["check"], finding["ranks"]) == (1, False, "interface", [1])
            assert "GLOO_SOCKET_IFNAME" in finding["fix"] and "eth0" in finding["problem"] + finding["fix"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0"}, "WORLD_SIZE"),
        ({"DUALPLANE_TIMEOUT": "soon"}, "DUALPLANE_TIMEOUT"),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": None}, "did not open"),
    ],
)
def test_a_broken_launch(variables, message, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value or str(free_port()))
    code, text = doctor("--json", "--timeout=0.2")
    assert code == 1 and message in json.loads(text)["findings"][0]["problem"]


def gpu_rank(rank, **changes):
    sound = {"gpu": "H100", "nccl_identity": f"uuid{rank}", "interfaces": ["lo", "eth0"], "shm_free": 1 << 40}
    return Facts(rank=rank, **{**sound, "versions": {"dualplane": "1", "torch": "2", "nccl": "3"}, **changes})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"nccl_identity": "uuid0"}, [("gpu", "warning", [0, 1])]),
        ({"nccl_identity": "uuid0", "data_backend": "nccl"}, [("gpu", "error", [0, 1])]),
        ({"nccl_identity": None}, [("nccl", "warning", [1])]),
        ({"nccl_identity": None, "data_backend": "nccl"}, [("nccl", "error", [1])]),
        (
            {"versions": {"dualplane": "9", "torch": "9"}},
            [("versions", "error", [0, 1]), ("versions", "warning", [0, 1])],
        ),
        ({"has_extension": False}, [("extension", "warning", [1])]),
        ({"nccl_interfaces": "ib,eth"}, []),
        ({"nccl_interfaces": "^docker,lo"}, []),
        ({"nccl_interfaces": "=eth"}, [("interface", "error", [1])]),
    ],
)
def test_faults_of_gpu_hosts(changes, expected):
    findings = diagnose([gpu_rank(0), gpu_rank(1, **changes)])
    assert [(finding.check, finding.severity, finding.ranks) for finding in findings] == expected
    assert all(finding.fix for finding in findings)


def doctor_with_small_transfers():
    speeds._ELEMENTS = 1 << 19
    return doctor("--json")


@pytest.mark.gpu
def test_ranks_with_gpus():
    code, report = report_of(run_ranks(doctor_with_small_transfers, 2))
    assert code == 0 and report["speeds"]["bandwidth_gb_s"]["gpu all_reduce"] > 0
    assert all(rank["device"].startswith("cuda") and rank["versions"]["nccl"] for rank in report["ranks"])


CHECKS = ["context", *gpu_checks.WORK, "abort"]


def doctor_gpu(plant=None, *flags):
    """`plant(rank)` first changes this rank's process. "Large" is then smaller, which saves time."""
    if plant is not None:
        SIZES.device_alone = 4096
        plant(int(os.environ["RANK"]))
    outcome = doctor("--gpu", "--json", *flags)
    assert not list(lifetime.ROOT.glob(f"*{lifetime.current_launch()}*"))
    return outcome


def failures_of(report):
    failures = {check["name"]: check["ranks"] for check in report["checks"] if check["status"] == "failed"}
    assert failures == {one["check"]: one["ranks"] for one in report["findings"] if one["severity"] == "error"}
    return failures


def without_a_gpu(rank):
    if rank == 1:
        torch.cuda.is_available = lambda: False


def with_gloo(rank):
    os.environ["DUALPLANE_DATA_BACKEND"] = "gloo"


def with_commits_apart(rank):
    """As on hosts of one GPU each, where any rank's commit can be resumed from."""
    os.environ["DUALPLANE_LAUNCH"] += f"-{rank}"


@pytest.mark.gpu
def test_gpu_checks_need_a_gpu_on_every_rank():
    code, report = report_of(run_ranks(doctor_gpu, 2, without_a_gpu))
    [error] = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert (code, report["checks"], error["check"], error["ranks"]) == (1, [], "gpu", [1])
    assert "CUDA_VISIBLE_DEVICES" in error["fix"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "plant", "gap"), [(1, None, "world of one"), (2, with_gloo, "staged"), (3, with_commits_apart, None)]
)
def test_gpu_checks_pass(size, plant, gap):
    code, report = report_of(run_ranks(doctor_gpu, size, plant))
    assert failures_of(report) == {}, report["findings"]
    assert code == 0
    assert [(check["name"], check["status"]) for check in report["checks"]] == [(name, "passed") for name in CHECKS]
    assert [gap in text for text in report["not_covered"]] == [True] * bool(gap)


@pytest.mark.gpu
@pytest.mark.long
def test_gpu_checks_under_torchrun():
    before = set(lifetime.ROOT.glob("*-doctor-*"))
    code, output = run_torchrun(*SHARING_A_GPU, "-m", "dualplane", "doctor", "--gpu")
    assert code == 0 and output.endswith("A job can run here.\n"), output
    assert re.findall(r"^  (\w[\w ]*?) +passed", output, re.MULTILINE) == CHECKS
    assert not re.search("Traceback|dropped|Deliberate|Not covered", output), output
    assert set(lifetime.ROOT.glob("*-doctor-*")) <= before


def with_wrong_sums(rank):
    reduce, launch = NcclTransport.reduce, GradientTraffic._launch

    def reduce_wrongly(self, buffer, op, dst):
        reduce(self, buffer, op, dst)
        if rank == 1:
            buffer[-1:] += 1

    NcclTransport.reduce = reduce_wrongly
    GradientTraffic._launch = lambda self, bucket, op: launch(self, bucket.mul_(1.01), op)


def with_three_faults(rank):
    """A result on the wrong device, a rollback that does nothing on the GPU, and a spoiled commit that is kept."""
    scatter, rollback = dp.CommContext.scatter, Recovery.rollback
    if rank == 0:
        dp.CommContext.scatter = lambda *args: {name: tensor.cpu() for name, tensor in scatter(*args).items()}
    Recovery.rollback = lambda self, keep: None if "replica_cuda" in self._inventory.names else rollback(self, keep)
    AbortGuard.is_clean = lambda self: True


@pytest.mark.gpu
def test_wrong_sums_fail_the_checks_that_use_them():
    code, report = report_of(run_ranks(doctor_gpu, 2, with_wrong_sums))
    failures = failures_of(report)
    assert code == 1
    assert [failures.get(name) for name in ("all_reduce", "reduce", "async collectives")] == [[1]] * 3
    assert {"DDP", "abort"} <= failures.keys() and not {"broadcast", "async ring"} & failures.keys()


@pytest.mark.gpu
def test_misplaced_results_and_wrong_commits_are_reported():
    code, report = report_of(run_ranks(doctor_gpu, 2, with_three_faults))
    assert (code, failures_of(report)) == (1, {"scatter": [0], "commit": [0, 1], "abort": [0, 1]})
    assert "result['commits'] is 3" in report["findings"][-1]["problem"]


def with_an_exception(rank):
    if rank == 1:
        gpu_checks.WORK["gather"] = lambda ctx, device: 1 / 0


@pytest.mark.gpu
def test_an_exception_ends_the_checks():
    code, report = report_of(run_ranks(doctor_gpu, 2, with_an_exception))
    assert (code, failures_of(report)) == (1, {"gather": [1]})
    assert "ZeroDivisionError" in report["findings"][-1]["problem"]
    assert [check["status"] for check in report["checks"][2:5]] == ["passed", "failed", "not run"]


def with_a_death(rank):
    if rank == 1:
        gpu_checks.WORK["all_gather"] = lambda ctx, device: os._exit(9)
    run = CheckRunner.run

    def run_and_skip_to_the_limit(self, give_up):
        run(self, give_up)
        self.deadline = time.monotonic()  # The survivor would wait that long for the dead rank's report.

    CheckRunner.run = run_and_skip_to_the_limit
    cli_doctor._REPORT_SECONDS = 0.5


@pytest.mark.gpu
def test_a_rank_that_dies_is_named():
    survivor, _ = run_ranks(doctor_gpu, 2, with_a_death)
    code, report = report_of([survivor])
    assert code == 1
    assert [(one["check"], one["ranks"]) for one in report["findings"][-2:]] == [
        ("connection", [1]),
        ("all_gather", [1]),
    ]
    assert [check["status"] for check in report["checks"][1:4]] == ["incomplete", "failed", "not run"]


def doctor_with_rank_zero_stuck(path):
    if os.environ["RANK"] == "0":
        gpu_checks.WORK["broadcast"] = lambda ctx, device: time.sleep(600)
    with open(path, "a") as file, contextlib.redirect_stdout(file):
        return main(["doctor", "--gpu", "--json", f"--timeout={short_timeout()}"])


@pytest.mark.gpu
@pytest.mark.long
def test_a_rank_that_is_stuck_still_reports(tmp_path):
    stuck, other = run_ranks(doctor_with_rank_zero_stuck, 2, tmp_path / "report")
    assert (stuck.exitcode, other.result) == (1, 1)
    assert failures_of(json.loads((tmp_path / "report").read_text())) == {"broadcast": [0]}
