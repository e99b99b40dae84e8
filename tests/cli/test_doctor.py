"""`dualplane doctor` passes a sound job, and names the fix for an unsound one."""

import contextlib
import io
import json
import os

import pytest
import torch

from dualplane.cli import main
from dualplane.cli.diagnosis import Facts, diagnose
from dualplane.testing._processes import run_ranks
from tests.support.hosts import Network
from tests.support.torchrun import free_port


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


def test_alone():
    threads = torch.get_num_threads()
    code, text = doctor()
    assert code == 0 and text.endswith("A job can run here.\n")
    assert all(part in text for part in (torch.__version__, "shm", "two processes", "latency", "GB/s"))
    assert torch.get_num_threads() == threads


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


@pytest.mark.gpu
def test_ranks_with_gpus():
    code, report = report_of(run_ranks(doctor, 2, "--json"))
    assert code == 0 and report["speeds"]["bandwidth_gb_s"]["gpu all_reduce"] > 0
    assert all(rank["device"].startswith("cuda") and rank["versions"]["nccl"] for rank in report["ranks"])
