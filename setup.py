"""Builds the C extension. With no compiler the install goes on without it."""

from setuptools import Extension, setup

native = Extension("dualplane.planes._native", ["src/dualplane/planes/_native.c"], optional=True, py_limited_api=True)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp310"}})
