"""Builds the C extensions. With no compiler the install goes on without them."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("src/dualplane/_native")
# A fused multiply-add would round otherwise than torch does, and traps would keep vectors out of a loop that chooses.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]


def extension(name: str, *others: str) -> Extension:
    return Extension(
        f"dualplane._native.{name}",
        sources=[f"{NATIVE / stem}.c" for stem in (name, *others)],
        depends=sorted(map(str, NATIVE.glob("*.h"))),
        extra_compile_args=FLAGS,
        optional=True,
        py_limited_api=True,
    )


if sysconfig.get_config_var("Py_GIL_DISABLED"):  # a free-threaded Python has no stable ABI
    setup()
else:
    extensions = [
        extension("core", "fast_calls", "fast_path", "kernels", "ring", "ring_object", "streams"),
        extension("encoder"),
        extension("decoder"),
    ]
    setup(ext_modules=extensions, options={"bdist_wheel": {"py_limited_api": "cp310"}})
