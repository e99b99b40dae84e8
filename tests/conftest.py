import os
import signal
from types import SimpleNamespace

import pytest
from hypothesis import settings

from dualplane.testing import _processes
from tests.support import gpu
from tests.support.gpu import faults

pytest_plugins = ["tests.support.fixtures"]

# Ranks are forked from one warm server, so what they all need is imported only once.
_processes.PRELOAD += [
    "pytest",
    "hypothesis",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "dualplane.autograd",
    "dualplane.ddp",
    "dualplane.elastic.restore.reading",
    "dualplane.elastic.state",
    "dualplane.data",
    "tests.support.gpu",
]
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with these ignored, and every process of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# The `gpu` tests by where they lie, the most valuable first. The last part takes the rest.
GPU_PARTS = {
    "streams": ("collectives/test_gpu.py", "collectives/test_launches.py", "values/test_founding_cases.py"),
    "backend": ("backend/",),
    "training": ("ddp/",),
    "state": ("elastic/",),
    "failures": ("world/", "health/"),
    "jobs": ("cli/", "examples/", "launch/"),
    "values": ("",),
}


def pytest_addoption(parser):
    parser.addoption("--gpu-parts", help=f"run only these gpu tests, in this order: all, or of {','.join(GPU_PARTS)}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing Lightning sets a variable of torch's, which every process of every test would inherit."""
    before = set(os.environ)
    result = yield
    for name in {"PYTORCH_NVML_BASED_CUDA_CHECK"} - before:
        os.environ.pop(name, None)
    return result


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--gpu-parts"):
        items[:] = _gpu_tests_in(list(GPU_PARTS) if chosen == "all" else chosen.split(","), items)
    for item in items:
        limits = {name: reason for marker in item.iter_markers("gpu") for name, reason in marker.kwargs.items()}
        if (reason := limits.get("real_only")) and not gpu.is_real():
            item.add_marker(pytest.mark.skip(reason=f"needs a real GPU: {reason}"))
        if (reason := limits.get("simulated_only")) and gpu.is_real():
            item.add_marker(pytest.mark.skip(reason=f"needs the simulated GPU: {reason}"))


def _gpu_tests_in(parts, items):
    if unknown := [part for part in parts if part not in GPU_PARTS]:
        raise pytest.UsageError(f"the gpu tests have no part {unknown[0]!r}. Their parts are {', '.join(GPU_PARTS)}.")

    def part_of(item):
        return next(part for part, places in GPU_PARTS.items() if item.nodeid.removeprefix("tests/").startswith(places))

    return [item for part in parts for item in items if item.get_closest_marker("gpu") and part_of(item) == part]


def pytest_terminal_summary(terminalreporter):
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ()))
    if count := sum(("gpu", True) in report.user_properties for report in reports):
        terminalreporter.write_line(f"{count} gpu tests ran on {gpu.describe()}")


@pytest.fixture(scope="session")
def gpu_fault_log(tmp_path_factory):
    log = tmp_path_factory.mktemp("gpu") / "faults"
    log.touch()
    return str(log)


@pytest.fixture(autouse=True)
def gpu_for_gpu_tests(request):
    """Without a real GPU, every process that a `gpu` test starts gets the simulated one, whose faults fail the test."""
    if request.node.get_closest_marker("gpu") is None:
        yield
        return
    request.node.user_properties.append(("gpu", True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(faults.LOG_VARIABLE, request.getfixturevalue("gpu_fault_log"))
        if not gpu.is_real():
            patch.setenv("SIMULATED_GPU_SEED", str(gpu.seed()))
            patch.setenv("PYTHONPATH", str(gpu.STARTUP), prepend=os.pathsep)
            patch.setattr(_processes, "_run_rank", gpu.run_rank_with_a_gpu)
            patch.setattr(_processes, "accelerator", SimpleNamespace(device_count=gpu.simulated_count))
        yield
        if found := faults.take():
            pytest.fail(f"the simulated GPU found {len(found)} faults, the first on {found[0]}", pytrace=False)
