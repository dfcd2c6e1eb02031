"""`fedcm-rehearse`."""

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.section import Config
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.deployment.state import State
from fedcm_lightning.errors import ConfigError


@command("rehearse")
def main(config: Config) -> None:
    kit = Kit.open(str(config.pop("kit")), coordinates=False)
    (name,) = kit.sites
    state = State.of(name, kit.folder, config.pop("state"))
    if config["output_dir"] is not None:
        raise ConfigError("A rehearsal keeps no run, so it takes no output_dir.")

    from fedcm_lightning.deployment import preview

    print(preview.rehearse(name, kit.folder, state, config))


if __name__ == "__main__":
    main()
