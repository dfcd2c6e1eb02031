"""`fedcm-site`."""

from contextlib import suppress
from pathlib import Path

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.classes import shun_kits
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.errors import ConfigError


@command("site")
def main(config: Config) -> None:
    shun_kits()
    require_flare()
    from fedcm_lightning.deployment.kits import Kit
    from fedcm_lightning.deployment.policy import Policy
    from fedcm_lightning.deployment.serving import serve_site
    from fedcm_lightning.deployment.state import State

    kit = Kit.open(str(config.pop("kit")), coordinates=False)
    (name,), policy = kit.sites, Policy.read(kit.folder)
    state = State.of(name, kit.folder, config.pop("state"))
    state.serve(policy.origin if "://" in policy.origin else Path(policy.origin))
    kit.reaches_coordinator()  # a kit of another consortium is refused before the slow imports

    from fedcm_lightning.deployment.site import Site
    from fedcm_lightning.privacy.encryption import Key
    from fedcm_lightning.run.loggers import require_usable
    from fedcm_lightning.training.stages import find_device

    own = compose_config(["dataset=csv"]) | config
    find_device((settings := Settings.of(own)).trainer)
    require_usable(settings)
    for key in settings.trainer.stated.keys() - Hardware.STEPPING - Hardware.PASSED_ON - Hardware.SHOWN:
        raise ConfigError(
            f"trainer.{key} is not for a site, which has one device and trains as long as the study does."
        )
    if policy.key:
        print(f"The sites' key has the fingerprint {Key(Path(policy.key)).fingerprint}.", flush=True)
    site = Site(name, kit.folder, own, state, f"the coordinator at {kit.address}")
    print(f"The site's budget, approvals and memory are in {state.folder}. Keep that folder.", flush=True)
    with suppress(KeyboardInterrupt):
        serve_site(kit, site.answer)


if __name__ == "__main__":
    main()
