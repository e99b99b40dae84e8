"""The table of types, which splitting, joining, flattening and matching all go by. Its rows are `Kind`s.

To add a type:

1. Add a row to the `KINDS` of the module where it belongs. Use `leaf` for a class with no tensors inside (see
   standard.py), `record` for one that is only its attributes (see objects.py), or a whole `Kind`. Give another
   package's class by its name (see pillow.py): never import it.
2. Give it the tag `max(BY_TAG) + 1`, which must stay under 128. If the `VERSION` of skeleton.py has been released,
   raise it, with the manifest's version, so that an older release names the reason why it cannot read the value.
3. Treat what the row decodes as hostile. The types of its fields are checked for you; sizes and contents are not.
4. Add awkward instances to `SAMPLES` in tests/codec/samples.py, and the type to the table in docs/values.md. Run
   `make test ARGS=tests/codec`.
"""

from dualplane.codec.kinds import (
    arrays,
    containers,
    custom,
    generators,
    huggingface,
    links,
    objects,
    omegaconf,
    pillow,
    sparse,
    standard,
    tensors,
)
from dualplane.codec.kinds.kind import Kind

# A class that fits several families belongs to the first: a dataclass keeps all of its attributes, even if it is also
# registered with torch's pytree. An attrs class goes by its registration.
_MODULES = (containers, standard, arrays, tensors, sparse, generators, objects, huggingface, custom)
KINDS = (
    *(kind for module in _MODULES for kind in module.KINDS),
    objects.ATTRS,
    *omegaconf.KINDS,
    *pillow.KINDS,
    *links.KINDS,
)
BY_TAG = {kind.tag: kind for kind in KINDS}
_BY_TYPE = {cls: kind for kind in KINDS for cls in kind.types}
_MOST_REMEMBERED = 4096
_remembered: dict[type, Kind] = {}  # No miss is kept, since torch's pytree may learn of the class later.


def kind_of(cls: type) -> Kind | None:
    """The kind of the instances of `cls`, or None if only pickle could send them."""
    if cls in custom.conversions:
        return custom.REGISTERED
    kind = _BY_TYPE.get(cls) or _remembered.get(cls)
    if kind is None:
        kind = next((kind for kind in KINDS if kind.accepts is not None and kind.accepts(cls)), None)
        if kind is not None:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[cls] = kind
    return kind
