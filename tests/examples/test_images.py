"""The image example's reading of folders as people have them."""

from __future__ import annotations

import shutil
import unicodedata

import numpy as np
import pytest

from tests.examples.support import import_example, write_folders

pytest.importorskip("torchvision")
Image = pytest.importorskip("PIL.Image")
images = import_example("imagenet_elastic", "images")


@pytest.fixture
def root(tmp_path):
    return write_folders(tmp_path / "my données", train=6, val=3)


def labels(dataset):
    return [dataset.classes[dataset[index][1]] for index in range(len(dataset))]


def transparent_palette():
    image = Image.new("P", (8, 8), 0)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "file_format", "rgb"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "BMP", (255, 255, 255)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (10, 20, 30, 255)), "PNG", (10, 20, 30)),
        (Image.new("RGBA", (8, 8), (10, 20, 30, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", (127, 127, 127)),
        (transparent_palette(), "GIF", (255, 255, 255)),
        (Image.fromarray(np.full((8, 8), 0x4000, np.uint16)), "PNG", (64, 64, 64)),
    ],
    ids=["grey", "bilevel", "cmyk", "opaque", "transparent", "grey-alpha", "palette", "16-bit"],
)
def test_every_kind_of_image_keeps_its_colour_under_any_name(tmp_path, image, file_format, rgb):
    image.save(tmp_path / "photo.JPEG", file_format)
    read = images.read_image(str(tmp_path / "photo.JPEG"))
    assert read.mode == "RGB"
    assert read.getpixel((4, 4)) == pytest.approx(rgb, abs=2)


def test_a_phone_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert images.read_image(str(tmp_path / "photo.jpg")).size == (4, 8)


def test_hidden_files_are_skipped_and_other_files_reported(root, caplog):
    picture = root / "train/red/0.png"
    for name in [
        "train/.DS_Store",
        "train/red/._0.png",
        "train/red/Thumbs.db",
        "train/.ipynb_checkpoints/0.png",
        "train/red/.ipynb_checkpoints/0-checkpoint.png",
        "val/__MACOSX/red/0.png",
        "train/red/notes.txt",
        "train/red/second shoot/Été 1.PnG",
    ]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, root / name)
    train, val = images.open_folders(root, 16)
    assert labels(train) == ["blue"] * 2 + ["green"] * 2 + ["red"] * 3
    assert labels(val) == ["blue", "green", "red"]
    assert [record.getMessage() for record in caplog.records] == [
        f"Skipped 1 files that are not images in a class folder, such as {root / 'train/red/notes.txt'}"
    ]


def test_val_classes_match_by_name_whatever_the_case_or_the_accents_encoding(tmp_path):
    root = write_folders(tmp_path, train=3, val=3, classes=("ant", "crème brûlée", "Zebra"))
    shutil.rmtree(root / "val/ant")
    (root / "val/crème brûlée").rename(root / "val" / unicodedata.normalize("NFD", "Crème Brûlée"))
    (root / "val").rename(root / "Val")
    assert labels(images.open_folders(root, 16)[1]) == ["crème brûlée", "Zebra"]


def test_classes_may_differ_in_case_alone(tmp_path):
    train, val = images.open_folders(write_folders(tmp_path, train=2, val=2, classes=("a", "A")), 16)
    assert labels(train) == labels(val) == ["A", "a"]


def test_linked_classes_are_followed(root, tmp_path):
    (root / "train/red").rename(tmp_path / "elsewhere")
    (root / "train/red").symlink_to(tmp_path / "elsewhere")
    assert labels(images.open_folders(root, 16)[0]).count("red") == 2


def flatten_val(root):
    for path in list(root.glob("val/*/*")):
        path.rename(root / "val" / path.name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "Cannot open the folder {root}: No such file"),
        (lambda root: shutil.rmtree(root / "val"), "{root}/val is missing"),
        (lambda root: (root / "val/red").rename(root / "val/pink"), "{root}/val/pink is a class that train/ lacks"),
        (lambda root: (root / "train/pink").mkdir(), "{root}/train/pink holds no images"),
        (flatten_val, "{root}/val holds no images in class folders"),
    ],
)
def test_a_bad_folder_is_named(root, damage, message):
    damage(root)
    with pytest.raises(images.DataError, match=message.format(root=root)):
        images.open_folders(root, 16)


@pytest.mark.parametrize("kept", [0, 5, 200], ids=["empty", "no-header", "truncated"])
def test_an_unreadable_image_is_named(root, kept):
    path = root / "val/red/0.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(images.DataError, match=f"Cannot read the image {path}"):
        labels(images.open_folders(root, 16)[1])
