"""The native core: shared memory between the ranks of a host. Memory is passed by its address, and is not checked."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

def copy(target: int, source: int, nbytes: int, past_cache: bool, /) -> None: ...
def kernel_names() -> list[str]:
    """Such as "float32 sum". A kernel is known by its position here."""

def combine(kernel: int, target: int, nbytes: int, scale: float, /, *terms: int) -> None:
    """Combine 1 to 64 arrays from left to right, floats each times `scale`. The target may be one of them."""

def region_bytes(members: int, capacity: int, /) -> int:
    """The shared memory that each member of a Ring needs."""

class Ring:
    """One member's end of a channel, as ring.h describes it. Other members are known by their position in `regions`."""

    moved: int
    def __new__(
        cls,
        regions: tuple[Tensor, ...],
        member: int,
        capacity: int,
        piece: int,
        on_tick: Callable[[int, bool], None],
        on_damage: Callable[[int], NoReturn],
        /,
    ) -> Ring: ...
    def send(self, reader: int, frame: bytes, /) -> None: ...
    def recv(self, writer: int, /) -> bytes: ...
    def reserve(self, nbytes: int, /) -> int:
        """The address at which to write the next chunk."""

    def post(self, reader: int, nbytes: int, /) -> None:
        """Send the chunk that was last reserved."""

    def peek(self, writer: int, nbytes: int, /) -> int:
        """The address of a writer's next chunk, which can be read until `release`."""

    def release(self, writer: int, /) -> None: ...
    def reduce(
        self, kernel: int, share: list[int], total: list[int], scale: float, divisor: int, dst: int, is_cold: bool, /
    ) -> None:
        """Reduce among all members, for `dst` or with -1 for all. The lists hold addresses and lengths, by turns."""

    def take_waits(self) -> list[float]:
        """From any thread: the seconds spent waiting for each member's frames and offers since the last call."""

    def wake(self) -> None:
        """From any thread: make a wait tick now."""

class FastCalls:
    """Whole collectives on a Ring, as fast_path.h describes them. Each returns NotImplemented if it misses."""

    seconds: float
    def __new__(cls, ring: Ring, hooks: object, /) -> FastCalls: ...
    def all_gather(self, name: str, detail: Any, value: bytes | Tensor, copies_own: bool, timeout: Any, /) -> list[Any]:
        """Every rank's short bytes, which must not start with 0xC1, or tensor. `name` and `detail` must match."""

    def broadcast(self, tensor: Any, src: Any, timeout: Any, /) -> Tensor:
        """In place."""

    def all_reduce(self, tensor: Any, op: Any, out: Any, timeout: Any, /) -> Tensor: ...
