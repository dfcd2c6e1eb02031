"""Opening a run folder, or the folder of a launched study."""

from collections.abc import Collection
from pathlib import Path

from fedcm_lightning.run.run import Run
from fedcm_lightning.storage.folder import MANIFEST, RESULT, current
from fedcm_lightning.storage.format import read


def load(path: str | Path, allow: Collection[str] = ()) -> Run:
    """Open a trained run, on the CPU. Nothing in the folder is unpickled or run.

    Args:
        path: A run folder; or the `output_dir` of `fedcm-launch`, whose questions then go to the sites.
        allow: The classes of your own that the run may import, such as `["mine.Net"]`.
    """
    folder = Path(path)
    if (folder / RESULT).is_file() and not (current(folder) / MANIFEST).exists():
        from fedcm_lightning.deployment.launched import LaunchedRun

        return LaunchedRun(folder)
    return Run(*read(folder, [allow] if isinstance(allow, str) else allow))
