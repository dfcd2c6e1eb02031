"""`job.json`: what one job of a sweep was asked, and how it ended."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fedcm_lightning.errors import ConfigError, RunFolderError
from fedcm_lightning.storage.checksums import MANIFEST

RECORD = "job.json"


class FigureSpec(BaseModel, extra="forbid"):
    """The `figure` key of an experiment: the plot that its sweep is run for."""

    title: str
    metric: str
    label: str
    axis: str | None = None  # the swept key along the horizontal axis
    floor: str | None = None  # the metric of a reference method
    paper: dict[str, float] = {}  # by the axis's value

    @classmethod
    def of(cls, stated: Any) -> "FigureSpec | None":
        try:
            return None if stated is None else cls.model_validate(stated)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ConfigError(f"{'.'.join(map(str, ('figure', *fault['loc'])))}: {fault['msg']}.") from error


class Job(BaseModel):
    settings: dict[str, str]  # the overrides, as they were spelt
    figure: FigureSpec | None = None
    federated: bool = True
    status: Literal["unfinished", "finished", "failed"] = "unfinished"
    error: str = ""
    seconds: float | None = None
    warnings: list[str] = []
    run: str | None = None  # the SHA-256 of the manifest that the job wrote

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{RECORD}.draft"
        draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")
        draft.replace(folder / RECORD)


@contextmanager
def tracked(job: Job, folder: Path) -> Iterator[None]:
    """A job that is killed stays "unfinished". A finished run keeps its record until another run has replaced it."""
    before, started = _run_in(folder), time.monotonic()
    if before is None:
        job.write(folder)
    try:
        yield
    except Exception as error:
        if before is None or _run_in(folder) != before:
            job.model_copy(update={"status": "failed", "error": str(error) or repr(error)}).write(folder)
        raise
    ending = {"status": "finished", "seconds": time.monotonic() - started, "run": _run_in(folder)}
    job.model_copy(update=ending).write(folder)


def _run_in(folder: Path) -> str | None:
    return hashlib.sha256((folder / MANIFEST).read_bytes()).hexdigest() if (folder / MANIFEST).exists() else None


def read_jobs(sweep: Path) -> dict[Path, Job]:
    """The jobs at any depth below `sweep`, by folder, with numbered folders in their order."""
    jobs = {}
    for path in sorted(sweep.rglob(RECORD), key=lambda path: [(len(part), part) for part in path.parts]):
        try:
            jobs[path.parent] = job = Job.model_validate_json(path.read_bytes())
            if job.run and _run_in(path.parent) not in (None, job.run):
                job.status, job.error = "failed", f"another run has replaced the one that {path} describes."
        except ValidationError:
            jobs[path.parent] = Job(settings={}, status="failed", error=f"{path} is damaged.")
    if not jobs:
        reason = f"holds no job of a sweep: there is no {RECORD} below it" if sweep.exists() else "does not exist"
        raise RunFolderError(f"{sweep} {reason}. Name a sweep's output_dir, or else its folder under multirun/.")
    return jobs
