"""Pillow's images, through the state that they give to `copy`. Pillow is never imported here."""

from operator import attrgetter
from typing import Any

from dualplane.codec.kinds.kind import Kind, leaf, subclasses

_IMAGES = subclasses("PIL.Image:Image")


def _unflatten_image(cls: Any, _children: None, state: list[Any]) -> Any:
    _, _, (width, height), _, pixels, *_ = state
    if type(pixels) is not bytes or not all(type(size) is int for size in (width, height)):
        raise ValueError("its pixels are malformed")
    if max(width, 1) * height > max(8 * len(pixels), 1 << 20):  # Pillow allocates first.
        raise ValueError(f"{len(pixels)} bytes do not make an image of {width} by {height}")
    image = object.__new__(cls)
    image.__setstate__(state)
    return image


def _encode_text(text: Any) -> list[Any]:
    return [str.__str__(text), text.lang, text.tkey]


KINDS = (
    Kind(93, lambda image: ([image.__getstate__()], None), _unflatten_image, (list,), accepts=_IMAGES),
    # These two stand in the `info` of an image that was read from a file.
    leaf(94, "PIL.TiffImagePlugin:IFDRational", ((int, float),) * 2, attrgetter("numerator", "denominator")),
    leaf(95, "PIL.PngImagePlugin:iTXt", (str, object, object), _encode_text),
)
