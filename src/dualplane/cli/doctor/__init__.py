"""`dualplane doctor`: could a job run here, and how fast? Run it alone, or on every rank under torchrun."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Sequence
from typing import NoReturn

import pydantic
import torch.distributed as dist

from dualplane.cli import COMMANDS
from dualplane.cli.doctor.check_runner import CheckRunner, CheckVerdict, RankChecks, gaps, judge
from dualplane.cli.doctor.diagnosis import Facts, Finding, diagnose, gather_facts, planes_of, require_gpus
from dualplane.cli.doctor.speeds import Speeds, measure, measure_with_a_partner
from dualplane.context import CommContext
from dualplane.errors import DualplaneError
from dualplane.formatting import name_ranks, table
from dualplane.world.launcher import open_store, read_launcher
from dualplane.world.rendezvous import Rendezvous

_REPORT_SECONDS = 5.0  # after the limit of the GPU checks, for each step of trading their outcomes


class DoctorReport(pydantic.BaseModel):
    """All that the command prints. These are also the fields of `--json`."""

    ranks: list[Facts] = []
    speeds: Speeds | None = None
    checks: list[CheckVerdict] = []
    not_covered: list[str] = []
    findings: list[Finding] = []

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("dualplane doctor", description=COMMANDS["doctor"])
    parser.epilog = "For a whole job, give torchrun its usual flags and then `-m dualplane doctor`."
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    gpu = "in place of measuring, check collectives, DDP, a commit and an abort on the GPUs, against the CPU"
    parser.add_argument("--gpu", action="store_true", help=gpu)
    timeout = "seconds to wait for other ranks, and for all the checks of --gpu (default: 60)"
    parser.add_argument("--timeout", type=_seconds, default=60, help=timeout)
    return _examine(parser.parse_args(words))


def _examine(args: argparse.Namespace) -> int:
    report = DoctorReport()
    rank = 0
    try:
        launcher = read_launcher()
        rank = launcher.rank if launcher else 0
        local_rank = launcher.local_rank if launcher else None
        report.ranks = [gather_facts(rank, local_rank or 0)]
        # Ranks talk over the store, which works where no context opens, and whatever has become of one that did.
        size = launcher.world_size if launcher else 1
        store = open_store(launcher, args.timeout) if launcher and size > 1 else dist.HashStore()
        rendezvous = Rendezvous(dist.PrefixStore("doctor", store), rank, size, args.timeout, lambda: None)
        report.ranks = list(map(Facts.model_validate, rendezvous.open({}, report.ranks[0].model_dump())))
    except DualplaneError as error:
        report.findings = [*diagnose(report.ranks), _failure("launch", error, rank)]
        print(_render(report, args.json))  # This rank has met no other that could speak for it.
        return 1
    report.findings = diagnose(report.ranks)
    if args.gpu:
        report.findings += require_gpus(report.ranks)
    doctor = _Doctor(report, rendezvous, rank, args)
    if report.ok and args.gpu:
        doctor.check_gpus()
    elif report.ok:
        doctor.try_context()
    doctor.print_report()
    return 0 if report.ok else 1


@dataclasses.dataclass
class _Doctor:
    """One rank's part in filling in the report, once all ranks have met. Each method is collective."""

    report: DoctorReport
    rendezvous: Rendezvous
    rank: int
    args: argparse.Namespace

    def try_context(self) -> None:
        """Open a real context and measure it. Every rank learns of every rank's failure."""
        report = self.report
        failures = []
        try:
            with CommContext(timeout=self.args.timeout) as ctx:
                for facts, planes in zip(report.ranks, ctx.all_gather(planes_of(ctx)), strict=True):
                    facts.planes = planes
                report.speeds = measure(ctx) if len(report.ranks) > 1 else None
            report.speeds = report.speeds or measure_with_a_partner(self.args.timeout)
        except (RuntimeError, OSError) as error:
            failures = [vars(_failure("connection", error, self.rank))]
        self.rendezvous.timeout = 2 * self.args.timeout + 30  # Some ranks fail at once, and others at their timeout.
        try:
            failures = [failure for theirs in self.rendezvous.share("failures", failures) for failure in theirs]
        except DualplaneError as error:
            failures.append(vars(_failure("connection", error, self.rank)))
        report.findings += {failure["problem"]: Finding(**failure) for failure in failures}.values()

    def check_gpus(self) -> None:
        runner = CheckRunner(self.rank, self.args.timeout, token=self.rendezvous.prefix.rpartition("/")[2])

        def report_and_exit() -> NoReturn:
            try:
                self._add_checks(runner)
                runner.free_commits()
                self.print_report()
            finally:
                os._exit(1)  # An orderly exit would wait for the thread that is stuck.

        try:
            runner.run(give_up=report_and_exit)
            self._add_checks(runner)
        finally:
            runner.free_commits()

    def print_report(self) -> None:
        """torchrun ends every rank when one fails, so none may leave before the report is out."""
        if self.rank == 0:
            print(_render(self.report, self.args.json), flush=True)
        with contextlib.suppress(DualplaneError):  # Rank 0 has left, and its store with it.
            self.rendezvous.share("printed", self.rank)

    def _add_checks(self, runner: CheckRunner) -> None:
        report = self.report
        outcomes = [RankChecks()] * len(report.ranks)
        outcomes[self.rank] = runner.outcomes
        self.rendezvous.timeout = max(runner.deadline - time.monotonic(), 0) + _REPORT_SECONDS
        try:
            shared = self.rendezvous.share("checks", runner.outcomes.model_dump())
            outcomes = list(map(RankChecks.model_validate, shared))
        except DualplaneError as error:
            problem = "These ranks did not report on their checks: they have died, or are stopped or cut off."
            fix = "Read their output, and their hosts' logs."
            report.findings.append(Finding("error", "connection", list(error.ranks), problem, fix))
        self.rendezvous.timeout = _REPORT_SECONDS
        for facts, theirs in zip(report.ranks, outcomes, strict=True):
            facts.planes = theirs.planes
        report.checks, findings = judge(outcomes)
        report.findings += findings
        report.not_covered = list(gaps(len(report.ranks), runner.outcomes.planes))


def _failure(check: str, error: Exception, rank: int) -> Finding:
    ranks = list(getattr(error, "ranks", ())) or [rank]
    return Finding("error", check, ranks, str(error))


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")
    return float(text)


def _render(report: DoctorReport, as_json: bool) -> str:
    if as_json:
        return report.model_dump_json(indent=2)
    parts = [_rank_table(report.ranks)] if report.ranks else []
    if (speeds := report.speeds) is not None:
        who = f"{speeds.ranks} ranks" if len(report.ranks) > 1 else "two processes of this host"
        rows = [("  latency", f"{speeds.latency_us:.0f}", "us")]
        rows += [(f"  {name}", f"{rate:.2f}", "GB/s") for name, rate in speeds.bandwidth_gb_s.items()]
        parts.append("\n".join([f"Between {who}:", *table(rows, right=[1])]))
    if report.checks:
        lines = table([_check_row(check) for check in report.checks], right=[2])
        parts.append("\n".join(["On the GPU, against the CPU's results:", *lines]))
    parts += [f"Not covered: {gap}" for gap in report.not_covered]
    for finding in report.findings:
        fix = f"\n  fix: {finding.fix}" if finding.fix else ""
        parts.append(f"{finding.severity} ({name_ranks(finding.ranks)}): {finding.problem}{fix}")
    return "\n\n".join([*parts, "A job can run here." if report.ok else "A job could not run here."])


def _check_row(check: CheckVerdict) -> tuple[str, ...]:
    seconds = "" if check.status == "not run" else f"{check.seconds:.2f} s"
    return f"  {check.name}", check.status, seconds, name_ranks(check.ranks) if check.ranks else ""


def _rank_table(ranks: list[Facts]) -> str:
    rows = [["rank", "host", "address", "device", "control", "data", "/dev/shm", "versions"]]
    for facts in ranks:
        planes = facts.planes or {}
        device = f"{facts.device} ({facts.gpu})" if facts.gpu else facts.device
        versions = ", ".join(f"{name} {version}" for name, version in facts.versions.items() if version)
        where = [str(facts.rank), facts.host, facts.address or "-", device]
        shm = f"{facts.shm_free / 2**30:.1f} GiB"
        rows.append([*where, planes.get("control", "-"), planes.get("data", "-"), shm, versions])
    return "\n".join(table(rows))
