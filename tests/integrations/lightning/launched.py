"""A training job for a real launcher. It is killed once at each of KILLS."""

import os
import sys
from pathlib import Path

import torch

import dualplane as dp
from tests.integrations import support
from tests.integrations.lightning import script

KILLS = ["substep 3", "after fit"]


def main(ctx, folder, elastic):
    starts = folder / f"starts-{os.environ['RANK']}"
    with starts.open("a") as file:
        kill_at = [*KILLS, None][file.tell()]
        file.write(".")
    support.begin(support.Start(2, kill_at), folder)
    weights = script.train(folder, elastic=elastic, devices=2)["weights"]
    torch.distributed.barrier()
    if os.environ["RANK"] == "0":
        torch.save(weights, folder / "weights")


if __name__ == "__main__":
    if sys.argv[1] == "run_elastic":
        dp.run_elastic(main, Path(sys.argv[2]), {})
    else:
        os.environ["RANK"] = os.environ.get("LOCAL_RANK", "0")  # For `support`. Lightning's launcher sets no RANK.
        main(None, Path(sys.argv[2]), {"checkpoints": sys.argv[1] == "checkpoints"})
        torch.distributed.destroy_process_group()
