"""`fedcm-launch`."""

from functools import partial

from fedcm_lightning.cli.command import command, warn
from fedcm_lightning.cli.train import run_folder
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.settings import Config


@command("launch")
def main(config: Config) -> None:
    require_flare()
    from fedcm_lightning.deployment.launching import launch

    warn(launch(config | {"output_dir": run_folder(config)}, partial(print, flush=True)))


if __name__ == "__main__":
    main()
