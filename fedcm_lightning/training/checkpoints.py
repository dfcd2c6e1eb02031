"""Each stage's last two checkpoints. A file ends in its own SHA-256, which PyTorch skips as it loads it."""

import hashlib
import warnings
from collections.abc import Collection
from pathlib import Path

from fedcm_lightning.errors import FedcmWarning

_DIGITS = 64


def keep(draft: Path, path: Path) -> None:
    """Make `draft` the checkpoint at `path`, and the one that was there its previous one."""
    with draft.open("r+b") as file:
        file.write(hashlib.file_digest(file, "sha256").hexdigest().encode())
    if path.exists():
        path.replace(_previous(path))
    draft.replace(path)


def last_whole(path: Path, passed: Collection[Path]) -> Path | None:
    """The checkpoint to resume a stage from, if any. `passed` has the paths of the stages before it.

    Where the stage has to be trained again, the later stages' checkpoints rest on weights that are gone, and go too.
    """
    if (resumed := newest_whole(path)) == path:
        return path
    damaged = any(each.exists() for each in versions(path))
    kept = {resumed, *passed, *map(_previous, passed)}
    for each in {*path.parent.glob("*.ckpt")} - kept:
        each.unlink()
    if damaged:
        how = "goes on from the checkpoint before it" if resumed else "starts afresh"
        warnings.warn(f'The checkpoint {path} is damaged, so the stage "{path.stem}" {how}.', FedcmWarning, 2)
    return resumed


def versions(path: Path) -> tuple[Path, Path]:
    """The places of a checkpoint and of the one before it."""
    return path, _previous(path)


def newest_whole(path: Path) -> Path | None:
    return next(filter(_is_whole, versions(path)), None)


def _previous(path: Path) -> Path:
    return path.with_suffix(f".previous{path.suffix}")


def _is_whole(path: Path) -> bool:
    content = memoryview(path.read_bytes() if path.exists() else b"")
    return hashlib.sha256(content[:-_DIGITS]).hexdigest().encode() == content[-_DIGITS:]
