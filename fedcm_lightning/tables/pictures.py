"""The cells of an image column: finding and checking their pictures, reading one, and writing samples."""

import io
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps, UnidentifiedImageError

from fedcm_lightning.errors import DataError, closest
from fedcm_lightning.tables import dicom
from fedcm_lightning.tables.labels import BLANKS, is_placeholder
from fedcm_lightning.tables.limits import MAX_PIXELS

Picture = str | bytes  # the absolute path of a file, or an array that was given in its place, as a PNG


def clean_pictures(cells: pd.Series, markers: Iterable[Any], folder: Path, where: str) -> pd.Series:
    """Each row's picture; None where the cell is empty or one of `markers`. Each is decoded, to find damage early."""
    missing = {*BLANKS, *(str(marker).casefold() for marker in markers)}
    pictures = [
        None if _is_blank(cell, missing) else as_picture(cell, folder, f"{where}, row {row}")
        for row, cell in cells.items()
    ]
    return pd.Series(pictures, dtype=object)


def as_picture(cell: Any, folder: Path, where: str) -> Picture:
    """A path, relative to `folder`, or an array of bytes or of numbers from 0 to 1."""
    if isinstance(cell, np.ndarray):
        return _as_png(cell, where)
    path = _find(folder, str(cell).strip(), where)
    too_large = f"{where}: {path} has more than {MAX_PIXELS:,} pixels, which is the limit. Save it smaller."
    try:
        with _open(str(path)) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise DataError(too_large)
            picture.load()
    except Image.DecompressionBombError as error:
        raise DataError(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:
        reason = "it is no PNG, JPEG or DICOM picture" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"{where}: {path} can't be read: {reason}. Export it again, or empty the cell.") from error
    return str(path)


def outline(picture: Picture) -> tuple[bool, int]:
    """Whether it is saved in colour, and its longer side."""
    with _open(picture) as opened:
        return Image.getmodebase(opened.mode) != "L", max(opened.size)


def read_picture(picture: Picture, size: int, channels: int) -> np.ndarray:
    """`(channels, size, size)`, from -1 to 1. What is transparent lies on white."""
    with _open(picture) as opened:
        upright = ImageOps.exif_transpose(opened)
    if upright.mode.startswith("I"):  # 16 bits of grey, which a conversion to 8 would clip
        bands, white = [upright.convert("F")] * channels, 2**16 - 1
    else:
        opaque = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        bands, white = [*opaque.convert("RGB" if channels == 3 else "L").split()], 2**8 - 1
    resized = [band.resize((size, size), Image.Resampling.BILINEAR) for band in bands]
    return np.array(resized, dtype=np.float32) * (2 / white) - 1


def as_array(pixels: np.ndarray) -> np.ndarray:
    """`(..., channels, size, size)` from -1 to 1 as bytes, `(..., size, size)` if grey and `(..., size, size, 3)`."""
    array = np.rint((np.moveaxis(pixels, -3, -1).clip(-1, 1) + 1) * 127.5).astype(np.uint8)
    return array[..., 0] if array.shape[-1] == 1 else array


def write_pictures(cells: pd.Series, folder: Path, beside: Path) -> list[str]:
    """Save each array as a PNG in `folder`, and give its path from the folder `beside`."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{row:0{len(str(len(cells)))}}.png" for row in range(1, len(cells) + 1)]
    for array, path in zip(cells, paths, strict=True):
        Image.fromarray(array).save(path)
    return [path.relative_to(beside).as_posix() for path in paths]


def _is_blank(cell: Any, missing: Collection[str]) -> bool:
    if isinstance(cell, str):
        return cell.strip().casefold() in missing or is_placeholder(cell.strip())
    return pd.isna(cell) is True


def _find(folder: Path, name: str, where: str) -> Path:
    path = (folder / PureWindowsPath(name).as_posix()).absolute()  # either kind of slash
    try:
        if path.is_file():
            return path
        beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise DataError(f"{where}: {path} can't be opened: {error.strerror}.") from error
    raise DataError(
        f"{where}: the picture {path} doesn't exist{closest(path.name, beside)}. A path starts from the folder of "
        "its table, or for a DataFrame from the working directory."
    )


def _as_png(array: np.ndarray, where: str) -> bytes:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    fractions = array.dtype.kind in "fb"
    shaped = array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,)) and 0 < array.size <= 4 * MAX_PIXELS
    if not shaped or array.dtype.kind not in "fbiu" or not 0 <= array.min() <= array.max() <= (1 if fractions else 255):
        raise DataError(
            f"{where}: an array must be (height, width) or (height, width, 3), of whole numbers from 0 to 255 or "
            f"fractions from 0 to 1. This one is {array.shape} of {array.dtype}."
        )
    saved = io.BytesIO()
    Image.fromarray(np.rint(array * 255.0 if fractions else array).astype(np.uint8)).save(saved, "PNG")
    return saved.getvalue()


@contextmanager
def _open(picture: Picture) -> Iterator[Image.Image]:
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),  # our limit is lower
        _as_saved(picture) as opened,
    ):
        yield opened


def _as_saved(picture: Picture) -> Image.Image:
    if isinstance(picture, str) and dicom.holds(picture):
        return dicom.read(picture)
    return Image.open(picture if isinstance(picture, str) else io.BytesIO(picture), formats=("PNG", "JPEG"))
