"""`fedcm-coordinator`."""

from contextlib import suppress

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.section import Config
from fedcm_lightning.deployment import require_flare


@command("coordinator")
def main(config: Config) -> None:
    from fedcm_lightning.deployment.kits import Kit
    from fedcm_lightning.deployment.serving import serve_coordinator

    require_flare()
    with suppress(KeyboardInterrupt):
        serve_coordinator(Kit.open(str(config["kit"]), coordinates=True))


if __name__ == "__main__":
    main()
