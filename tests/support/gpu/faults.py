"""What the simulation has against a program. A real GPU goes on after these faults, so they are logged, not raised."""

import json
import os
import traceback
from pathlib import Path

LOG_VARIABLE = "SIMULATED_GPU_FAULTS"
_HERE = str(Path(__file__).parent)


def report(rule):
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_HERE)]
    text = f"rank {os.environ.get('RANK', 0)}: {rule}\n{''.join(traceback.format_list(frames[-8:]))}"
    with open(os.environ.get(LOG_VARIABLE, "/dev/stderr"), "a") as log:
        log.write(json.dumps(text) + "\n")


def take():
    """The faults that any process has reported since the last call."""
    with open(os.environ[LOG_VARIABLE], "r+") as log:
        found = [json.loads(line) for line in log]
        log.truncate(0)
    return found
