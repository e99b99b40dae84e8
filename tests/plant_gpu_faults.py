"""Plant faults in a copy of the source, one at a time, and see whether the simulated GPU's tests catch each.

python tests/plant_gpu_faults.py [WORDS OF A FAULT'S NAME]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    parts: str  # of the gpu tests


FAULTS = [
    Fault(
        "an async call does not wait for the caller's stream",
        "collectives/pending.py",
        "accelerator.follow(self._start, stream.device)",
        "pass",
        "streams",
    ),
    Fault(
        "wait() does not order the current stream",
        "collectives/pending.py",
        "accelerator.follow(self._end, self._stream.device)",
        "pass",
        "streams",
    ),
    Fault(
        "inputs get no record_stream for the side stream",
        "collectives/pending.py",
        "accelerator.keep_for_current_stream(outcome.tensors(), stream.device)",
        "pass",
        "streams",
    ),
    Fault(
        "results get no record_stream for the stream that waits",
        "collectives/pending.py",
        "accelerator.keep_for_current_stream(pending.tensors(), self._stream.device)",
        "pass",
        "streams",
    ),
    Fault(
        "record_stream is given conj views",
        "accelerator.py",
        "_torch.plain_parts(tensor)",
        "[tensor]",
        "streams",
    ),
    Fault(
        "no stream waits for NCCL",
        "transport/nccl.py",
        "work.wait()  # the current stream waits, not the host",
        "pass",
        "streams",
    ),
    Fault(
        "the host waits for NCCL",
        "transport/nccl.py",
        "self.moved += nbytes",
        "self.moved += nbytes; torch.cuda.current_stream().synchronize()",
        "streams",
    ),
    Fault(
        "async collectives launch from the helper thread",
        "collectives/communicator.py",
        "timeout, async_op, start_here, refuse)",
        "timeout, async_op, False, refuse)",
        "streams",
    ),
    Fault(
        "communicators are not ordered with each other",
        "world/groups.py",
        'os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"',
        "pass",
        "streams",
    ),
    Fault(
        "DDP does not wait for its launches",
        "ddp/traffic.py",
        "self._launches.pop(0).wait()",
        "self._launches.pop(0)",
        "training",
    ),
    Fault(
        "a commit's side stream does not wait for the stage",
        "elastic/commit/memory/copier.py",
        "accelerator.follow(source.filled, device)",
        "pass",
        "state",
    ),
    Fault(
        "pinned memory is sealed and reused before its copy has ended",
        "elastic/commit/memory/copier.py",
        "accelerator.wait_for(accelerator.record_event(device, for_host=True))",
        "pass",
        "state",
    ),
    Fault(
        "a staged commit is sealed whatever became of its step",
        "elastic/commit/committer.py",
        "may_seal = self._await_clean_step()",
        "may_seal = True",
        "state",
    ),
    Fault(
        "an unstaged commit is sealed whatever became of its step",
        "elastic/commit/committer.py",
        "require_clean(self._await_clean_step())",
        "None",
        "state",
    ),
    Fault(
        "a commit is judged before the GPU has finished its step",
        "elastic/commit/abort_guard.py",
        "self._world.nccl.wait_for(end)",
        "pass",
        "state",
    ),
    Fault(
        "the commit's thread ignores the capture of a graph",
        "accelerator.py",
        "_IGNORE_OTHER_THREADS = 1",
        "_IGNORE_OTHER_THREADS = 0",
        "state",
    ),
    Fault(
        "the program's own subgroups are not aborted",
        "world/nccl_groups.py",
        "if dist.group.WORLD not in self.own:",
        "if True:",
        "failures",
    ),
    Fault(
        "TORCH_NCCL_DESYNC_DEBUG is left on",
        "world/group_settings.py",
        '"TORCH_NCCL_DESYNC_DEBUG": "0",',
        "",
        "failures",
    ),
    Fault(
        "the program's own subgroups keep a watchdog that kills",
        "world/groups.py",
        "_default_settings.push(lasting.pop_all())",
        "pass",
        "state",
    ),
    Fault(
        "a communicator that DDP shares is shut down twice",
        "_torch/groups.py",
        " and type(group) is dist.ProcessGroup",
        "",
        "failures",
    ),
    Fault(
        "a launch during an abort goes unnoticed",
        "world/nccl_groups.py",
        "return list(map(_torch.count_launches, groups)) != launches",
        "return False",
        "failures",
    ),
    Fault(
        "an abort by the program goes unseen",
        "world/nccl_groups.py",
        "_torch.call_before_any_abort(_warn_of_programs_abort)",
        "pass",
        "state",
    ),
    Fault(
        "a message to oneself is copied on whichever stream is current",
        "values/point_to_point.py",
        "AsyncCall(comm.executor.side_stream(), comm.monitor",
        "AsyncCall(None, comm.monitor",
        "streams",
    ),
    Fault(
        "the backend's side stream does not wait for the caller's",
        "backend/gpu/route.py",
        "accelerator.follow(start, device)",
        "pass",
        "backend",
    ),
    Fault(
        "the backend lets a script read what an abort leaves",
        "world/nccl_groups.py",
        "self.before_spoiling()",
        "pass",
        "backend",
    ),
    Fault(
        "the backend's call on the CPU overtakes the check of earlier launches",
        "backend/group.py",
        "self._gpu.checks.ahead_of(call.run)",
        "call.run",
        "backend",
    ),
    Fault(
        "the backend's launches are committed unchecked",
        "elastic/commit/committer.py",
        "nccl_groups.await_checks()",
        "pass",
        "backend",
    ),
]


def failure_with(fault):
    """The first test that fails with this fault in the source, or None."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(shutil.copytree(ROOT / "src/dualplane", Path(folder, "dualplane")), fault.file)
        source = file.read_text()
        if source.count(fault.right) != 1:
            sys.exit(f"{fault.file} must hold {fault.right!r} exactly once. Bring {__file__} up to date.")
        file.write_text(source.replace(fault.right, fault.wrong))
        env = {"SIMULATED_GPU_SEED": "0", **os.environ, "PYTHONPATH": folder}
        command = [sys.executable, "-m", "pytest", "-qx", "--timeout=25", f"--gpu-parts={fault.parts}"]
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    if run.returncode != 1:
        sys.exit(f"pytest could not run the tests:\n{run.stdout}{run.stderr}")
    test = re.search(r"^(?:FAILED|ERROR) (\S+)", run.stdout, re.MULTILINE)[1]
    rule = re.search(r"the simulated GPU found \d+ faults, the first on (.*)", run.stdout)
    return f"{test}\n        {rule[1]}" if rule else test


def main():
    chosen = [fault for fault in FAULTS if " ".join(sys.argv[1:]) in fault.name]
    caught = 0
    for fault in chosen:
        failure = failure_with(fault)
        caught += failure is not None
        print(f"caught: {fault.name}\n    by {failure}" if failure else f"MISSED: {fault.name}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main()
