"""Builds the C extension. With no compiler the install goes on without it."""

import sysconfig

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # a free-threaded Python has no stable ABI
    setup()
else:
    native = Extension(
        "dualplane._native.core",
        [f"src/dualplane/_native/{name}.c" for name in ("core", "fast_calls", "kernels", "ring", "ring_object", "streams")],
        extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
        optional=True,
        py_limited_api=True,
    )
    setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp310"}})
