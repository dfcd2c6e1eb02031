"""The federation across machines. docs/deployment.md describes it.

The coordinator and the sites exchange byte strings, and `flare` only carries them. NVIDIA FLARE runs in processes of
its own, which never hold a row.
"""

from importlib.util import find_spec

from fedcm_lightning.errors import ConfigError


def require_flare() -> None:
    if find_spec("nvflare") is None:
        raise ConfigError(
            "Running sites as separate processes needs NVIDIA FLARE (Linux only). Install the extra: "
            "run `pip install '.[flare]'` in the project's folder."
        )
