"""What goes wrong inside a walk over a value, and the public errors that it becomes."""

from typing import NoReturn

from dualplane.errors import DecodeError, EncodeError, MismatchError, is_interruption, raise_if_interruption

_REMEDIES = (
    "Say how to send it with dp.register_type(cls, to_plain, from_plain), "
    "or open the context with allow_pickle=True if you trust every rank."
)


class PathError(Exception):
    """A problem at one place in a value. Containers add their steps as it rises, so a walk need not keep a path."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.steps: list[str] = []  # innermost first

    def path(self, root: str) -> str:
        """Such as `value['a'][0]`, with the middle left out if it is very long."""
        steps = [step for step in reversed(self.steps) if step]
        if len(steps) > 24:
            steps[12:-8] = [" ... "]
        return root + "".join(steps)


class Unsendable(PathError):
    """A value that cannot be sent. With no `remedy` of its own, `register_type` and `allow_pickle` are the remedies."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        super().__init__(reason)
        self.remedy = remedy


def as_unsendable(error: Exception) -> Unsendable:
    """`error`, or an Unsendable that it caused. What a signal handler raised is raised again instead."""
    if isinstance(error, Unsendable):
        return error
    raise_if_interruption(error)
    problem = Unsendable(f"reading it raised {type(error).__name__}: {error}", "")
    problem.__cause__ = error
    return problem


def raise_encode_error(error: Exception) -> NoReturn:
    """Raise the public error for a value that could not be taken apart, with the path and the remedy."""
    problem = as_unsendable(error)
    remedy = _REMEDIES if problem.remedy is None else problem.remedy
    raise EncodeError(f"{problem.path('value')} cannot be sent: {problem}. {remedy}".rstrip()) from problem.__cause__


def raise_damaged(error: Exception) -> NoReturn:
    """Raise the public error for bytes that no sender wrote, unless `error` is public already."""
    if isinstance(error, DecodeError | MismatchError) or is_interruption(error):
        raise error
    raise DecodeError(f"the description of a value is damaged: {type(error).__name__}: {error!s:.300}") from error
