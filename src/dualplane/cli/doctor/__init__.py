"""`dualplane doctor`: could a job run here, and how fast? Run it alone, or on every rank under torchrun."""

from __future__ import annotations

import argparse
import math
import os
import time
from typing import NoReturn

import pydantic
import torch.distributed as dist

from dualplane.cli.doctor.check_runner import CheckRunner, CheckVerdict, RankChecks, gaps, judge
from dualplane.cli.doctor.diagnosis import Facts, Finding, diagnose, gather_facts, planes_of, require_gpus
from dualplane.cli.doctor.speeds import Speeds, measure, measure_with_a_partner
from dualplane.context import CommContext
from dualplane.errors import DualplaneError
from dualplane.formatting import name_ranks
from dualplane.world.launcher import open_store, read_launcher
from dualplane.world.rendezvous import Rendezvous

_REPORT_SECONDS = 5.0  # after the limit of the GPU checks, for each step of trading their outcomes


class DoctorReport(pydantic.BaseModel):
    ranks: list[Facts] = []
    speeds: Speeds | None = None
    checks: list[CheckVerdict] = []
    not_covered: list[str] = []
    findings: list[Finding] = []

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For a whole job, give torchrun its usual flags and then `-m dualplane doctor`."
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="in place of measuring, check collectives, DDP, a commit and an abort on the GPUs, against the CPU",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60,
        help="seconds to wait for other ranks, and for all the checks of --gpu (default: 60)",
    )


def run(args: argparse.Namespace) -> int:
    report, meeting, rank = DoctorReport(), None, 0
    try:
        launcher = read_launcher()
        rank = launcher.rank if launcher else 0
        report.ranks = [gather_facts(rank, (launcher.local_rank or 0) if launcher else 0)]
        if launcher is not None and launcher.world_size > 1:
            # Over the store, since these are just the faults that keep a context from opening.
            store = dist.PrefixStore("doctor", open_store(launcher, args.timeout))
            meeting = Rendezvous(store, rank, launcher.world_size, args.timeout, lambda: None)
            report.ranks = [Facts.model_validate(card) for card in meeting.open({}, report.ranks[0].model_dump())]
    except DualplaneError as error:
        report.findings = [*diagnose(report.ranks), _failure("launch", error, rank)]
        print(_render(report, args.json))  # This rank has met no other that could speak for it.
        return 1
    report.findings = diagnose(report.ranks)
    if args.gpu:
        report.findings += require_gpus(report.ranks)
    if report.ok and args.gpu:
        _check_gpus(report, meeting, rank, args)
    elif report.ok:
        _try_context(report, meeting, rank, args.timeout)
    return _conclude(report, meeting, rank, args.json)


def _conclude(report: DoctorReport, meeting: Rendezvous | None, rank: int, as_json: bool) -> int:
    if rank == 0:
        print(_render(report, as_json), flush=True)
    if meeting is not None:
        _await_rank_zero(meeting, rank)
    return 0 if report.ok else 1


def _try_context(report: DoctorReport, meeting: Rendezvous | None, rank: int, timeout: float) -> None:
    """Open a real context and measure it. Every rank learns of every rank's failure."""
    failures = []
    try:
        with CommContext(timeout=timeout) as ctx:
            for facts, planes in zip(report.ranks, ctx.all_gather(planes_of(ctx)), strict=True):
                facts.planes = planes
            report.speeds = measure(ctx) if meeting else None
        report.speeds = report.speeds or measure_with_a_partner(timeout)
    except (RuntimeError, OSError) as error:
        failures = [_failure("connection", error, rank).model_dump()]
    if meeting is not None:
        meeting.timeout = 2 * timeout + 30  # Some ranks fail at once, and others only when their wait is over.
        try:
            failures = [failure for theirs in meeting.share("failures", failures) for failure in theirs]
        except DualplaneError as error:
            failures.append(_failure("connection", error, rank).model_dump())
    report.findings += map(Finding.model_validate, {failure["problem"]: failure for failure in failures}.values())


def _check_gpus(report: DoctorReport, meeting: Rendezvous | None, rank: int, args: argparse.Namespace) -> None:
    runner = CheckRunner(rank, args.timeout, token=meeting.prefix.rpartition("/")[2] if meeting else str(os.getpid()))

    def report_and_exit() -> NoReturn:
        try:
            _add_checks(report, meeting, rank, runner)
            runner.free_commits()
            _conclude(report, meeting, rank, args.json)
        finally:
            os._exit(1)  # An orderly exit would wait for the thread that is stuck.

    try:
        runner.run(give_up=report_and_exit)
        _add_checks(report, meeting, rank, runner)
    finally:
        runner.free_commits()


def _add_checks(report: DoctorReport, meeting: Rendezvous | None, rank: int, runner: CheckRunner) -> None:
    """Trade outcomes over the store, which works whatever has become of the contexts."""
    outcomes = [RankChecks()] * len(report.ranks)
    outcomes[rank] = runner.outcomes
    if meeting is not None:
        meeting.timeout = max(runner.deadline - time.monotonic(), 0) + _REPORT_SECONDS
        try:
            outcomes = list(map(RankChecks.model_validate, meeting.share("checks", runner.outcomes.model_dump())))
        except DualplaneError as error:
            problem = "These ranks did not report on their checks: they have died, or are stopped or cut off."
            fix = "Read their output, and their hosts' logs."
            silent = list(error.ranks)
            report.findings.append(
                Finding(severity="error", check="connection", ranks=silent, problem=problem, fix=fix)
            )
        meeting.timeout = _REPORT_SECONDS
    for facts, theirs in zip(report.ranks, outcomes, strict=True):
        facts.planes = theirs.planes
    report.checks, findings = judge(outcomes)
    report.findings += findings
    report.not_covered = gaps(len(report.ranks), runner.outcomes.planes)


def _await_rank_zero(meeting: Rendezvous, rank: int) -> None:
    """torchrun ends every rank when one fails, so none may leave before the report is out."""
    try:
        meeting.share("printed", rank)
    except DualplaneError:
        return  # Rank 0 has left, and its store with it.


def _failure(check: str, error: Exception, rank: int) -> Finding:
    ranks = list(getattr(error, "ranks", ())) or [rank]
    return Finding(severity="error", check=check, ranks=ranks, problem=str(error))


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")
    return float(text)


def _render(report: DoctorReport, as_json: bool) -> str:
    if as_json:
        return report.model_dump_json(indent=2)
    parts = [_table(report.ranks)] if report.ranks else []
    if (speeds := report.speeds) is not None:
        who = f"{speeds.ranks} ranks" if len(report.ranks) > 1 else "two processes of this host"
        lines = [f"Between {who}:", f"  {'latency':16}{speeds.latency_us:8.0f} us"]
        parts.append(
            "\n".join([*lines, *(f"  {name:16}{rate:8.2f} GB/s" for name, rate in speeds.bandwidth_gb_s.items())])
        )
    if report.checks:
        parts.append("\n".join(["On the GPU, against the CPU's results:", *map(_check_line, report.checks)]))
    parts += [f"Not covered: {gap}" for gap in report.not_covered]
    for finding in report.findings:
        fix = f"\n  fix: {finding.fix}" if finding.fix else ""
        parts.append(f"{finding.severity} ({name_ranks(finding.ranks)}): {finding.problem}{fix}")
    return "\n\n".join([*parts, "A job can run here." if report.ok else "A job could not run here."])


def _check_line(check: CheckVerdict) -> str:
    if check.status == "not run":
        return f"  {check.name:19}not run"
    blame = f"  {name_ranks(check.ranks)}" if check.ranks else ""
    return f"  {check.name:19}{check.status}{check.seconds:7.2f} s{blame}"


def _table(ranks: list[Facts]) -> str:
    rows = [["rank", "host", "address", "device", "control", "data", "/dev/shm", "versions"]]
    for facts in ranks:
        planes = facts.planes or {}
        device = f"{facts.device} ({facts.gpu})" if facts.gpu else facts.device
        versions = ", ".join(f"{name} {version}" for name, version in facts.versions.items() if version)
        where = [str(facts.rank), facts.host, facts.address or "-", device]
        rows.append(
            [*where, planes.get("control", "-"), planes.get("data", "-"), f"{facts.shm_free / 2**30:.1f} GiB", versions]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
