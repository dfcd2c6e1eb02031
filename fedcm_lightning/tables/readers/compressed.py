"""The bytes of a file, whether it is compressed or not."""

import bz2
import gzip
import lzma
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from fedcm_lightning.errors import DataError
from fedcm_lightning.tables import limits
from fedcm_lightning.tables.labels import listing

TEXT = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")

_CHUNK = 2**24


def unpacked(path: Path) -> Path:
    """The name of what a compressed file holds.

    >>> [unpacked(Path(name)).name for name in ("a.tsv.gz", "a.zip", "a.dta")]
    ['a.tsv', 'a.csv', 'a.dta']
    """
    if path.suffix.lower() not in COMPRESSED:
        return path
    inner = path.with_suffix("")
    return inner if inner.suffix else inner.with_suffix(".csv")


def read_bytes(path: Path) -> bytes:
    try:
        if path.suffix.lower() not in COMPRESSED:
            return path.read_bytes()
        chunks: list[bytes] = []
        with _opened(path) as file:
            while chunk := file.read(_CHUNK):
                chunks.append(chunk)
                if sum(map(len, chunks)) > limits.MAX_UNPACKED:
                    raise DataError(f"{path.name} unpacks to over {limits.MAX_UNPACKED:,} bytes. Unpack it yourself.")
        return b"".join(chunks)
    except (OSError, EOFError, RuntimeError, BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path.name} can't be read: {getattr(error, 'strerror', None) or error}.") from error


def _opened(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        import pyarrow

        return pyarrow.input_stream(path, compression="zstd")
    if suffix != ".zip":
        return gzip.open(path) if suffix == ".gz" else bz2.open(path) if suffix == ".bz2" else lzma.open(path)
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not (name.endswith("/") or Path(name).name.startswith("."))]
        if len(names) != 1 or Path(names[0]).suffix.lower() not in ("", *TEXT):
            raise DataError(f"{path.name} holds {listing(names) or 'nothing'}, not one text table. Unpack it.")
        return archive.open(names[0])
