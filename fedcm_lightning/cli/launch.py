"""`fedcm-launch`."""

from hydra.core.hydra_config import HydraConfig

from fedcm_lightning.cli.command import command, warn
from fedcm_lightning.cli.train import run_folder
from fedcm_lightning.config.composing import name_for_wandb
from fedcm_lightning.config.section import Config
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.findings import abridged


@command("launch")
def main(config: Config) -> None:
    require_flare()
    from fedcm_lightning.deployment.launching import launch

    name_for_wandb(config, HydraConfig.get().overrides.task)
    notes, effect = launch(config | {"output_dir": run_folder(config)})
    warn([*abridged(notes), *(effect.warnings if effect else ())])
    if effect:
        print(f"\n{effect}")


if __name__ == "__main__":
    main()
