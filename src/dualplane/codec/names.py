"""Names for classes, and finding a class by name with no import and no call of anyone's code."""

import os
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# The module of the script itself has the second name in the workers that multiprocessing starts.
_MAIN = ("__main__", "__mp_main__")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def name_of(cls: Any) -> str:
    """A class's or a function's `module:qualified.name`, the same in every process of a job."""
    return f"{_MAIN[0] if cls.__module__ in _MAIN else cls.__module__}:{cls.__qualname__}"


def qualified_name(name: str) -> str:
    """A name without its module, and so the same after a class has moved to another."""
    return name.partition(":")[2]


def find_class(name: str) -> type | None:
    """The class of that name in a module that is already loaded."""
    path, bracket, _ = name.partition("[")
    found: Any = find_loaded(path, type)
    if found is not None and bracket:  # pydantic makes `Box[int]` a subclass of `Box` that no module holds
        subclasses: list[type] = type.__subclasses__(found)
        return next((cls for cls in subclasses if cls.__qualname__ == qualified_name(name)), None)
    return found  # type: ignore[no-any-return]


def find_loaded(name: str, cls: type[T]) -> T | None:
    """What has that name in a module that is already loaded, if it is a `cls`."""
    module, _, qualified = name.partition(":")
    found = _find_in(_MAIN if module == _MAIN[0] else (module,), qualified, cls)
    if found is None and module.startswith("dualplane."):  # A checkpoint may hold a class of ours that has since moved.
        return _find_in([other for other in list(sys.modules) if other.startswith("dualplane.")], qualified, cls)
    return found


def _find_in(modules: Iterable[str], qualified: str, cls: type[T]) -> T | None:
    for module in modules:
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):
            found = _namespace(found).get(part)
        if issubclass(type(found), cls):
            return found  # type: ignore[no-any-return]
    return None


def _namespace(holder: object) -> Mapping[str, Any]:
    """What a module or a class holds. `getattr` and `vars` would run the hooks by which lazy modules import."""
    for base in (ModuleType, type):
        if issubclass(type(holder), base):
            return vars(base)["__dict__"].__get__(holder)  # type: ignore[no-any-return]
    return {}


def is_user_module(module: ModuleType | None) -> bool:
    """Whether it is the script or a file of its project, and no installed library."""
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    is_installed = not isinstance(file, str) or file.startswith(_STANDARD_LIBRARY) or "-packages/" in file
    return module.__name__ in _MAIN or not (is_installed or module.__name__.startswith("dualplane."))


def inherits(cls: type, *names: str) -> bool:
    """Whether `cls` derives from one of the named classes, whose packages need not be installed."""
    return any(base is not None and base in cls.__mro__ for base in map(find_class, names))
