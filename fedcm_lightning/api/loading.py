"""Opening a run folder, or the folder of a launched study."""

from collections.abc import Collection
from pathlib import Path

from fedcm_lightning.api import snapshots
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage.folder import MANIFEST, RESULT, current
from fedcm_lightning.storage.format import read


def load(path: str | Path, allow: Collection[str] = (), device: str = "cpu") -> Run:
    """Open a trained run. Nothing in it is run, and of a checkpoint only weights and plain values are unpickled.

    Args:
        path: A run folder or a checkpoint; or the `output_dir` of `fedcm-launch`, whose questions go to the sites.
        allow: The classes of your own that the run may import, such as `["mine.Net"]`.
        device: Where effects and samples are worked out, such as "cuda".
    """
    folder, allow = Path(path), [allow] if isinstance(allow, str) else allow
    if folder.is_file():
        return snapshots.read(folder, allow).to(device)
    if (folder / RESULT).is_file() and not (current(folder) / MANIFEST).exists():
        from fedcm_lightning.deployment.launched import LaunchedRun

        return LaunchedRun(folder).to(device)
    return Run(*read(folder, allow)).to(device)
