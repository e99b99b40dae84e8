"""Builds the C extension. With no compiler the install goes on without it."""

import sysconfig

from setuptools import Extension, setup

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # a free-threaded Python has no stable ABI
    setup()
else:
    native = Extension(
        "dualplane._native.kernels", ["src/dualplane/_native/kernels.c"], optional=True, py_limited_api=True
    )
    setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp310"}})
