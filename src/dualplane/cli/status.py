"""`dualplane status`: what every rank of this host's jobs is doing, and which one the others wait for."""

import argparse
import json
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import psutil

from dualplane.cli import COMMANDS
from dualplane.errors import ignoring
from dualplane.formatting import name_ranks, table
from dualplane.health import stragglers
from dualplane.health.status import RunningJob, survey_jobs

_HEADINGS = ("rank", "host", "pid", "call", "waiting", "commits", "awaited")
_NO_JOB = "dualplane status: no job of this user has a context or a process group open on this host"


def main(words: Sequence[str]) -> int:
    """Exit with 1 if no job is running."""
    parser = argparse.ArgumentParser("dualplane status", description=COMMANDS["status"])
    parser.add_argument("--stacks", action="store_true", help="add each rank's stack")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args(words)
    jobs = survey_jobs(args.stacks)
    if args.json:
        print(json.dumps({"jobs": [_summarize(job) for job in jobs]}, indent=2))
    elif jobs:
        print("\n\n".join("\n".join(_lines(job)) for job in jobs))
    if not jobs:
        print(_NO_JOB, file=sys.stderr)
    return 0 if jobs else 1


def _summarize(job: RunningJob) -> dict[str, Any]:
    reports = dict(job.reports)  # more may be arriving
    awaited = stragglers.awaited_seconds(reports)
    rows: list[dict[str, Any]] = []
    for rank, (host, pid) in sorted(job.roster.processes.items()):
        report = reports.get(rank)
        rows.append(
            {
                "rank": rank,
                "host": host,
                "pid": pid,
                "call": f"{report.call} at {report.site}" if report and report.call else None,
                "waiting_seconds": report and round(report.seconds, 3),
                "commits": report and report.commits,
                "awaited_seconds": round(awaited.get(rank, 0.0), 3),
                "stack": report and report.stack,
            }
        )
    if any(report.shard_lag is not None for report in reports.values()):
        for row in rows:
            row["shard_lag"] = reports[row["rank"]].shard_lag if row["rank"] in reports else None
    straggler = stragglers.find_straggler(reports)
    if not reports and len(job.local) < len(rows):  # those on other hosts cannot get far without this host's
        straggler = min(address.rank for address in job.local)
    return {"ranks": rows, "straggler": straggler}


def _lines(job: RunningJob) -> list[str]:
    summary = _summarize(job)
    has_lag = any("shard_lag" in row for row in summary["ranks"])
    rows: list[Sequence[str]] = [(*_HEADINGS, "shard lag") if has_lag else _HEADINGS]
    ranks_at: dict[str, list[int]] = {}
    for row in summary["ranks"]:
        call = row["call"] or _whereabouts(job, row["rank"])
        waiting = f"{row['waiting_seconds']:.1f} s" if row["call"] else None
        awaited = f"{row['awaited_seconds']:.2f} s" if job.reports else None
        cells = [row["rank"], row["host"], row["pid"], call, waiting, row["commits"], awaited]
        if has_lag:
            cells.append(row["shard_lag"])
        rows.append(["-" if cell is None else str(cell) for cell in cells])
        if row["stack"]:
            ranks_at.setdefault(row["stack"], []).append(row["rank"])
    lines = table(rows, right=(0, 2, 4, 5, 6, 7))
    straggler = summary["straggler"]
    lines.append(f"straggler: {'none' if straggler is None else name_ranks([straggler])}")
    for stack, ranks in ranks_at.items():
        lines += "", f"{name_ranks(ranks)}:", textwrap.indent(textwrap.dedent(stack).rstrip(), "  ")
    return lines


def _whereabouts(job: RunningJob, rank: int) -> str:
    """What stands in place of a call."""
    if report := job.reports.get(rank):
        return f"(none) at {report.site}" if report.site else "(none)"
    if rank in job.roster.left:
        return "(has left)"
    local = next((address for address in job.local if address.rank == rank), None)
    if local is None:
        return "(no answer: stopped, cut off, or holding the GIL)" if job.reports else "(ask on its own host)"
    with ignoring(psutil.Error):
        if psutil.Process(local.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "(stopped)"
    return "(no answer: holding the GIL)"
