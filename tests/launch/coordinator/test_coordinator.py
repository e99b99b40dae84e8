"""The coordinator's decisions, with scripted supervisors on real sockets."""

import asyncio
import socket

from dualplane.elastic.progress import ProgressTracker
from dualplane.launch.coordinator.causes import Cause, FailureKind
from dualplane.launch.coordinator.coordinator import FunctionCoordinator
from dualplane.launch.coordinator.links import CoordinatorLink, CoordinatorMessage


def play(script, ranks, silence=30.0):
    """Run `script(links)` against a coordinator that allows one restart."""

    async def main():
        pairs = [[await CoordinatorLink.open(end, silence) for end in socket.socketpair()] for _ in range(ranks)]
        coordinator = asyncio.create_task(
            FunctionCoordinator([pair[0] for pair in pairs], 1, ProgressTracker("0-0")).run()
        )
        links = [pair[1] for pair in pairs]
        await say(links, "ready")
        result = await script(links)
        for link in links:
            link.close()
        await coordinator
        return result

    return asyncio.run(main())


async def say(links, kind, causes=None):
    """Every link sends a message of this `kind`. Returns the answer, which must be the same for all."""
    for rank, link in enumerate(links):
        link.send(CoordinatorMessage(kind=kind, cause=(causes or {}).get(rank)))
    [answer] = {await link.receive() for link in links}
    return answer


def test_a_death_is_the_cause_even_if_its_effects_are_heard_first():
    effect = Cause.of_rank(FailureKind.RAISED, 0, "raised RuntimeError: Connection closed by peer")
    blame = Cause.of_rank(FailureKind.BLAMED, 1, "raised PeerLostError")
    death = Cause.of_exit(2, -9)

    async def script(links):
        assert (await say(links, "failed", dict.fromkeys(range(3), effect))).kind == "restart"
        assert (await say(links, "ready", {1: blame, 2: death})).cause == death
        assert (await say(links, "failed", dict.fromkeys(range(3), blame))).kind == "report"
        return await say(links, "ready")

    verdict = play(script, 3)
    assert (verdict.kind, verdict.cause, verdict.cause.exit_code) == ("quit", death, 137)
    assert "1 restart with" in verdict.note and blame.summary in verdict.note


def test_an_idle_rank_is_kept_and_a_silent_one_is_lost():
    async def script(links):
        verdict = asyncio.create_task(links[0].receive())
        await asyncio.sleep(0.8)
        assert not verdict.done()
        links[1]._writer.write = lambda _: None
        return await verdict

    verdict = play(script, 2, silence=0.5)
    assert (verdict.kind, verdict.cause.kind, verdict.cause.blamed) == ("quit", FailureKind.LOST, (1,))
    assert "silent for 0.5 s" in verdict.cause.summary
