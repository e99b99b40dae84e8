"""The C extensions. They are optional: without the core, gloo serves the ranks of a host, and Python is the codec."""

import importlib.util

__all__ = ["HAS_CORE", "core", "is_complete"]

try:
    from dualplane._native import core
except ImportError:
    core = None  # type: ignore[assignment]

HAS_CORE = core is not None


def is_complete() -> bool:
    """Whether every extension was built."""
    return HAS_CORE and all(importlib.util.find_spec(f"{__name__}.{name}") for name in ("encoder", "decoder"))
