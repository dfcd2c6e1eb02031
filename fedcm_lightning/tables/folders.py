"""Which files of a folder are the sites' tables. None that may be one is passed over in silence."""

import re
import warnings
from pathlib import Path

from fedcm_lightning.errors import ConfigError, DataError, FedcmWarning, closest
from fedcm_lightning.tables.labels import listing, tidy
from fedcm_lightning.tables.layout import SUFFIXES
from fedcm_lightning.tables.limits import enforce_sites
from fedcm_lightning.tables.readers.compressed import COMPRESSED, TEXT, unpacked
from fedcm_lightning.tables.readers.frames import ARROW, PARQUET
from fedcm_lightning.tables.readers.statistical import CATALOG, STATISTICAL

_NO_TABLES = {
    *(".md", ".rst", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".ppt", ".pptx", ".html", ".tex", ".bib", ".names"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".tif", ".tiff", ".bmp", ".webp", ".eps", ".dcm"),
    *(".py", ".pyc", ".ipynb", ".r", ".rmd", ".qmd", ".rproj", ".jl", ".do", ".ado", ".sas", ".sps", ".sh", ".bat"),
    *(".sql", ".wal"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".smcl", ".spv", ".lock", ".bak", ".tmp", ".lnk", ".url"),
    *(".md5", ".sha256", ".crc", ".sig", ".dvc", ".dot", ".gv", ".gml", ".dagitty", ".bif", CATALOG),
}
_NOTES = {"readme", "license", "licence", "notes", "codebook", "graph"}  # words in the name of a .txt that is no site
_ABOUT = _NOTES | {"metadata", "schema", "config", "manifest", "datapackage", "makefile", "sha256sums", "thumbs"}


def site_files(given: str | None) -> dict[str, Path]:
    """Each site's file, by the site's name."""
    if not given:
        raise ConfigError("Set dataset.path to a folder with one table per site, or to one table.")
    path = Path(given).expanduser()
    if not path.exists():
        beside = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        raise DataError(f"dataset.path: {path} doesn't exist{closest(path.name, beside)}.")
    files = sorted(filter(_may_be_table, path.iterdir())) if path.is_dir() and not _is_dataset(path) else [path]
    sites: dict[str, list[Path]] = {}
    for each in files:
        sites.setdefault(_site(each).casefold(), []).append(each)
    chosen = [_one_of(each) for each in sites.values()]
    formats = f"Tables end in {', '.join(SUFFIXES)}, and text may be compressed as {', '.join(COMPRESSED)}."
    if not any(map(_is_read, chosen)):
        raise DataError(f"dataset.path: {path} holds no table. {formats}")
    if unread := [each.name for each in chosen if not _is_read(each)]:
        raise DataError(
            f"{path} holds {listing(unread)}, which may be a site's table but can't be read. Save it in another "
            f"format, or move it out of the folder. {formats}"
        )
    enforce_sites(str(path), len(chosen))
    return {_site(each): each for each in chosen}


def _site(path: Path) -> str:
    return tidy(unpacked(path).stem)


def _is_read(path: Path) -> bool:
    return unpacked(path).suffix.lower() in (TEXT if path.suffix.lower() in COMPRESSED else SUFFIXES)


def _is_dataset(path: Path) -> bool:
    """Spark writes one Parquet table as a folder."""
    return path.suffix.lower() in PARQUET


def _may_be_table(path: Path) -> bool:
    suffix, words = unpacked(path).suffix.lower(), re.split(r"[\W_]", path.stem.casefold())
    if path.name.startswith((".", "~$")) or path.name.endswith("~") or path.name == "_SUCCESS" or suffix in _NO_TABLES:
        return False
    if path.is_dir():
        return _is_dataset(path)
    return _NOTES.isdisjoint(words) if suffix == ".txt" else _is_read(path) or _ABOUT.isdisjoint(words)


def _one_of(files: list[Path]) -> Path:
    """Of one site's files. An export, such as a CSV file, goes before the file that it was made from."""
    read = [each for each in files if _is_read(each)] or files[:1]
    best = [each for each in read if each.suffix.lower() not in (*STATISTICAL, *COMPRESSED, *ARROW)] or read
    if len(best) > 1:
        raise DataError(
            f'{best[0].name} and {best[1].name} would both be site "{_site(best[1])}". Remove or rename one.'
        )
    if others := [each.name for each in read if each != best[0]]:
        warnings.warn(f"{best[0].name} is read, and not {listing(others)} beside it.", FedcmWarning, stacklevel=2)
    return best[0]
