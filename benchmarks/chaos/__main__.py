"""The chaos benchmark's command line and report."""

from __future__ import annotations

import argparse
import sys
import time
from collections import Counter

from benchmarks import chaos
from benchmarks.chaos import host, plan
from benchmarks.chaos.stretch import Run


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=chaos.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="DataLoader workers of each rank")
    parser.add_argument("--plan", action="store_true", help="list the faults, and deal none")
    return parser.parse_args()


def report(runs: list[Run], faults: int, seconds: float) -> int:
    landed = Counter(pair for run in runs for pair in run.landed)
    print("\nWhere the faults within a launch landed:")
    print(" " * 10, *(f"{phase:>7}" for phase in plan.PHASES))
    for kind in plan.KINDS:
        print(f"{kind:10}", *(f"{landed[kind, phase]:7}" for phase in plan.PHASES))
    dealt = [fault for run in runs for fault in run.dealt]
    endings = Counter(fault.launcher for fault in dealt if isinstance(fault, plan.Ending))
    print("Endings:", ", ".join(f"{count} under {launcher}" for launcher, count in endings.most_common()))
    resumes = sum(run.ledger.resumes for run in runs)
    print(f"{len(dealt)} of {faults} faults dealt and {resumes} resumes checked, in {seconds:.0f} s.")
    broken = [breach for run in runs for breach in run.ledger.broken]
    for breach in broken:
        print(breach.partition("\n")[0])
    print(f"{len(broken)} broken check(s)." if broken else "Every check held.")
    return 1 if broken else 0


def main() -> int:
    args = parse()
    stretches = plan.draw(args.faults, args.seed)
    if args.plan:
        for stretch in stretches:
            print(stretch, *stretch.faults, sep="\n  ")
        return 0
    host.isolate()
    start = time.monotonic()
    runs = [Run(stretch, args.seed, args.workers) for stretch in stretches]
    for run in runs:
        run.play()
    return report(runs, args.faults, time.monotonic() - start)


if __name__ == "__main__":
    sys.exit(main())
