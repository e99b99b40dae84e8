"""What a host's agent and its workers tell each other in a job that can resize: links in a folder of the agent's.

The job runs in rounds, each on a fixed set of hosts. The agent asks for a pause, and the workers make it at a commit.
"""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from dualplane.errors import PeerLostError
from dualplane.system import lifetime

FOLDER_VARIABLE = "DUALPLANE_AGENT"
ROUND_VARIABLE = "DUALPLANE_ROUND"  # Empty while the host is getting ready for its first.

_SIGNAL_SKEW_SECONDS = 0.25  # between the processes of a host that are all sent SIGTERM
_POLL_SECONDS = 0.01


class PauseRequest(NamedTuple):
    """A request to end a round at its next commit, and to move that commit off the ranks that leave."""

    round: int
    leaving: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join(map(str, (self.round, *self.leaving)))

    @classmethod
    def parse(cls, text: str | None) -> PauseRequest | None:
        numbers = [int(word) for word in (text or "").split()]
        return cls(numbers[0], tuple(numbers[1:])) if numbers else None


class AgentBoard:
    """The links, as the agent or one of its workers uses them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def find(cls) -> AgentBoard | None:
        """That of the agent which has started this process, if its job can resize."""
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder)) if folder else None

    # The agent's side

    def name_job(self, name: str) -> None:
        self._write("job", name)

    def ask(self, request: PauseRequest | None) -> None:
        if self._read("request") != (text := str(request or " ")):
            self._write("request", text)

    def granted(self, round: int) -> PauseRequest | None:
        """The request for which the workers have paused, if they have."""
        request = PauseRequest.parse(self._read("paused"))
        return request if request is not None and request.round == round else None

    def has_state(self, round: int) -> bool:
        """Whether the workers have a State that holds the job's newest commit, and that will pause when asked."""
        return self._read("state") == str(round)

    def announce_resize(self, round: int) -> None:
        self._write("resized", str(round))

    def set_sigterm(self, meaning: Literal["unknown", "hand over", "end"]) -> None:
        """Say what a SIGTERM is now to mean to the workers."""
        self._write("sigterm", meaning)

    # A worker's side

    def pending_request(self) -> str:
        """This round's request, as text. Empty if there is none."""
        text = self._read("request") or " "
        return text if text.partition(" ")[0] == os.environ.get(ROUND_VARIABLE) else ""

    def present_round(self) -> tuple[str, int]:
        """A name for the job, and the round's number. The workers of its earlier rounds have all been stopped."""
        return self._read("job") or "", int(os.environ.get(ROUND_VARIABLE) or -1)

    def is_resizing(self) -> bool:
        """Whether this round has been ended on purpose, so that what stops a worker now is no failure."""
        round = self.present_round()[1]
        return self._read("resized") == str(round) or self.granted(round) is not None

    def announce_state(self) -> None:
        self._write("state", os.environ.get(ROUND_VARIABLE) or " ")

    def pause(self, request: PauseRequest) -> NoReturn:
        """Say that the commit is handed over, and wait to be ended."""
        self._write("paused", str(request))
        launch = lifetime.current_launch()
        while not self.is_ending_scripts():
            if lifetime.has_ended(launch):
                raise PeerLostError("the job has paused to resize, but this host's `dualplane run` is gone.")
            time.sleep(_POLL_SECONDS)
        raise SystemExit(128 + signal.SIGTERM)

    def is_ending_scripts(self) -> bool:
        """Whether it is the agent that ends this worker. It may start another, and frees the commits otherwise."""
        return self._read("sigterm") == "end"

    def is_handing_over(self) -> bool:
        """After a SIGTERM: whether the whole host has got it, and the agent wants it to reach one more commit."""
        deadline = time.monotonic() + _SIGNAL_SKEW_SECONDS
        while (meaning := self._read("sigterm")) == "unknown" and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return meaning == "hand over" and not lifetime.has_ended(lifetime.current_launch())

    def _read(self, name: str) -> str | None:
        return lifetime.read_link(self.folder / name)

    def _write(self, name: str, text: str) -> None:
        lifetime.set_link(self.folder / name, text)
