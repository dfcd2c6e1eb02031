"""`fedcm-site`."""

from contextlib import suppress
from functools import partial

from fedcm_lightning.cli.command import command
from fedcm_lightning.config import compose_config
from fedcm_lightning.settings import Config, Settings


@command("site")
def main(config: Config) -> None:
    from fedcm_lightning.deployment.kits import Kit
    from fedcm_lightning.deployment.policy import Policy
    from fedcm_lightning.deployment.serving import serve_site

    kit, say = Kit.open(str(config.pop("kit")), coordinates=False), partial(print, flush=True)
    Policy.read(kit.folder)
    kit.reaches_coordinator()  # a kit of another consortium is refused before the slow imports

    from fedcm_lightning.deployment.site import Site
    from fedcm_lightning.training.loggers import require_usable
    from fedcm_lightning.training.stages import find_device

    (name,), own = kit.sites, compose_config(["dataset=csv"]) | config
    find_device((settings := Settings.of(own)).trainer)
    require_usable(settings)
    with suppress(KeyboardInterrupt):
        serve_site(kit, Site(name, kit.folder, own, say).answer, say)


if __name__ == "__main__":
    main()
