"""The C extensions. They are optional: without the core, gloo serves the ranks of a host, with the same results."""

__all__ = ["HAS_CORE", "core"]

try:
    from dualplane._native import core
except ImportError:
    core = None  # type: ignore[assignment]

HAS_CORE = core is not None
