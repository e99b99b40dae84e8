"""The datasets: class folders as people have them, or scikit-learn's digits."""

from __future__ import annotations

import logging
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision import transforms

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
HIDDEN = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")

log = logging.getLogger("imagenet")


class DataError(Exception):
    """A folder or an image that the user has to mend."""


@dataclass
class Images:
    samples: list[tuple[str | np.ndarray, int]]  # a path or pixels, and a place in `classes`
    classes: list[str]
    transform: Callable[[Image.Image], torch.Tensor]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        source, label = self.samples[index]
        image = read_image(source) if isinstance(source, str) else Image.fromarray(source).convert("RGB")
        return self.transform(image), label


def open_digits(size: int) -> tuple[Images, Images]:
    """1,437 digits to train on and 360 to validate on."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = list(zip((digits.images * 255 / 16).astype(np.uint8), digits.target.tolist(), strict=True))
    classes, transform = list("0123456789"), normalized(transforms.Resize(size))
    train = [sample for number, sample in enumerate(samples) if number % 5]
    return Images(train, classes, transform), Images(samples[::5], classes, transform)


def open_folders(root: Path, size: int) -> tuple[Images, Images]:
    """The images under root/train/CLASS and root/val/CLASS, with ImageNet's augmentations."""
    train, val = find_split(root, "train"), find_split(root, "val")
    classes = sorted({composed(folder.name) for folder in visible(train) if folder.is_dir()})
    least_area, margin = (0.08, 256 / 224) if size >= 128 else (0.8, 1)  # thumbnails cannot spare much
    augment = normalized(transforms.RandomResizedCrop(size, (least_area, 1)), transforms.RandomHorizontalFlip())
    center = normalized(transforms.Resize(round(size * margin)), transforms.CenterCrop(size))
    train_set = Images(list_samples(train, classes), classes, augment)
    if empty := set(range(len(classes))) - {label for _, label in train_set.samples}:
        raise DataError(f"{train / classes[min(empty)]} holds no images. Fill it or remove it.")
    return train_set, Images(list_samples(val, classes), classes, center)


def read_image(path: str) -> Image.Image:
    """Any image as upright 8-bit RGB, on white where it is transparent. Its content decides its format."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise DataError(f"Cannot read the image {path}: {error}. Replace it, and run again to go on.") from None


def normalized(*steps: Callable) -> transforms.Compose:
    statistics = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(**statistics)])


def find_split(root: Path, name: str) -> Path:
    folders = [path.name for path in visible(root) if path.is_dir()]
    if (place := find_name(name, folders)) is None:
        raise DataError(f"{root / name} is missing. DIR needs train/ and val/, each with a folder for every class.")
    return root / folders[place]


def list_samples(split: Path, classes: list[str]) -> list[tuple[str, int]]:
    samples, skipped = [], []
    for entry in visible(split):
        if not entry.is_dir():
            skipped.append(entry)
        elif (label := find_name(composed(entry.name), classes)) is None:
            raise DataError(f"{entry} is a class that train/ lacks. Add it there, or remove it here.")
        else:
            for path in files_under(entry):
                if path.suffix.lower() in SUFFIXES:
                    samples.append((str(path), label))
                else:
                    skipped.append(path)
    if not samples:
        raise DataError(f"{split} holds no images in class folders, such as {split / 'cat' / '1.jpg'}.")
    if skipped:
        log.warning("Skipped %d files that are not images in a class folder, such as %s", len(skipped), skipped[0])
    return samples


def find_name(name: str, names: list[str]) -> int | None:
    """The place of the name as it is, or else of the only one that differs from it in letter case alone."""
    if name in names:
        return names.index(name)
    places = [place for place, other in enumerate(names) if other.casefold() == name.casefold()]
    return places[0] if len(places) == 1 else None


def composed(name: str) -> str:
    """macOS writes an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def files_under(folder: Path) -> Iterator[Path]:
    for path in visible(folder):
        if path.suffix.lower() not in SUFFIXES and path.is_dir():  # the suffix first: a million stats are slow
            yield from files_under(path)
        else:
            yield path


def visible(folder: Path) -> list[Path]:
    """A folder's entries, in the same order on every host."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(HIDDEN)]
    except OSError as error:
        raise DataError(f"Cannot open the folder {folder}: {error.strerror}.") from None
    return sorted(paths, key=lambda path: composed(path.name))
