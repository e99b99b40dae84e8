"""Pillow's images, through the state that they give to `copy`. Pillow is never imported here."""

from __future__ import annotations

from typing import Any

from dualplane.codec.kinds.kind import Kind
from dualplane.codec.names import find_class, inherits


def _build_image(cls: Any, _children: None, state: list[Any]) -> Any:
    _, _, (width, height), _, pixels, *_ = state
    if type(pixels) is not bytes or not all(type(size) is int for size in (width, height)):
        raise ValueError("its pixels are malformed")
    if max(width, 1) * height > max(8 * len(pixels), 1 << 20):  # Pillow allocates first.
        raise ValueError(f"{len(pixels)} bytes do not make an image of {width} by {height}")
    image = object.__new__(cls)
    image.__setstate__(state)
    return image


KINDS = (
    Kind(
        93,
        lambda image: ([image.__getstate__()], None),
        _build_image,
        (list,),
        accepts=lambda cls: inherits(cls, "PIL.Image:Image"),
        format=2,
    ),
    # These two stand in the `info` of an image that was read from a file.
    Kind(
        94,
        lambda ratio: ([ratio.numerator, ratio.denominator], None),
        lambda cls, _children, *terms: cls(*terms),
        ((int, float),) * 2,
        accepts=lambda cls: cls is find_class("PIL.TiffImagePlugin:IFDRational"),
        format=2,
    ),
    Kind(
        95,
        lambda text: ([str.__str__(text), text.lang, text.tkey], None),
        lambda cls, _children, *parts: cls(*parts),
        (str, object, object),
        accepts=lambda cls: cls is find_class("PIL.PngImagePlugin:iTXt"),
        format=2,
    ),
)
