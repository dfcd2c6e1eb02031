"""`fedcm-approve`."""

from fedcm_lightning.cli.command import command
from fedcm_lightning.config.section import Config
from fedcm_lightning.deployment.approvals import Approvals
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.deployment.state import State
from fedcm_lightning.errors import ConfigError

_DECISIONS = {"y": True, "yes": True, "n": False, "no": False}


@command("approve")
def main(config: Config) -> None:
    for key in (each for each in ("yes", "rehearse") if not isinstance(config[each], bool)):
        raise ConfigError(f"{key} must be true or false, not {config[key]!r}.")
    kit = Kit.open(str(config["kit"]), coordinates=False)
    (name,) = kit.sites
    approvals = Approvals(state := State.of(name, kit.folder, config["state"]))
    if not (pending := approvals.pending()):
        print(f"No request waits in {state.folder}.")
    for request in pending:
        print(f"{request.text}\n")
        if config["rehearse"] and request.launch:
            from fedcm_lightning.deployment import preview

            print(preview.rehearse(name, kit.folder, state, preview.config_of(request.launch)))
        if (approved := config["yes"] or _asked()) is not None:
            approvals.decide(request, approved)
        print({True: "Approved.", False: "Declined.", None: "It goes on waiting."}[approved])


def _asked() -> bool | None:
    try:
        return _DECISIONS.get(input("Approve this? yes, no, or nothing to decide later: ").strip().casefold())
    except EOFError:
        return None


if __name__ == "__main__":
    main()
