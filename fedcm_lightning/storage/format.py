"""Writing a trained run as JSON, YAML and safetensors, and reading it back. Nothing is unpickled."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedcm_lightning.config.classes import unlisted
from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import RunFolderError
from fedcm_lightning.findings import Finding, released
from fedcm_lightning.graph import PartialGraph, read_partial_graph
from fedcm_lightning.images.model import ImageModel, TrainedImages
from fedcm_lightning.images.wiring import Wiring
from fedcm_lightning.models.dcm import DCM, Component
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import Network, one_site
from fedcm_lightning.models.rank_critic import RankCritic
from fedcm_lightning.models.structure import Conditional, input_width
from fedcm_lightning.models.terms import TermPath, padded_alike
from fedcm_lightning.models.variables import Variables, variables_for
from fedcm_lightning.storage import checksums, migrations
from fedcm_lightning.storage.checksums import PICTURES, ROWS
from fedcm_lightning.storage.folder import MANIFEST, OWNER_ONLY, UNFINISHED, current, replacing, subfolders
from fedcm_lightning.storage.placeholders import stand_in_note, stand_in_rows
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.discovery import as_comment, noise_settings
from fedcm_lightning.tables.protocol import REMOVED
from fedcm_lightning.training.trained import Trained

FORMAT = 3
OF_ROWS = ("values", "weights", "seen", "design", "identity", "draws", "follow_up", "sizes", REMOVED)
MODEL, _JSON = "model.safetensors", ("schema", "model", "history")
OWN_FINDINGS = "findings.json"  # of a site: those that quote its cells

Contents = dict[str, Any]  # a run's "graph", its JSON files, and by site the tensors of each of the site's files


def write(trained: Trained, config: Config, notes: Sequence[Finding], folder: Path) -> None:
    """Into a folder that the caller has claimed. Each file that `_write` makes gets a checksum."""
    with replacing(folder) as draft:
        _write(trained, config, notes, draft)


def _write(trained: Trained, config: Config, notes: Sequence[Finding], folder: Path) -> None:
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
    contents, names = contents_of(trained), subfolders(trained.sites)
    (folder / "graph.txt").write_text(contents["graph"], encoding="utf-8")
    for name in _JSON:
        write_json(folder / f"{name}.json", contents[name])
    for site, files in contents["sites"].items():
        (home := folder / "sites" / names[site]).mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        for name, tensors in files.items():
            save_file(tensors, home / name)
        if own := [each.to_dict() for each in notes if each.public is not None and site in each.sites]:
            write_json(home / OWN_FINDINGS, own)
    manifest = {"format": FORMAT, "written_by": installed_version(), "sites": names}
    write_json(folder / MANIFEST, manifest | listed(notes))


def contents_of(trained: Trained, with_rows: bool = True) -> Contents:
    modules = _modules(trained.dcm, trained.proxies.values(), trained.images.models.values())
    weights, sites = modules.state_dict(), {}
    weights |= {key: each.expand(len(trained.sites), *each.shape) for key, each in _frozen(modules).items()}
    for index, site in enumerate(trained.sites):
        files = {MODEL: {key: each[index : index + 1] for key, each in weights.items()}}
        if with_rows:
            pictures = {key: each[index : index + 1] for key, each in trained.images.real.items()}
            files |= {ROWS: trained.own[index]} | ({PICTURES: pictures} if pictures else {})
        sites[site] = {
            name: {key: each.cpu().clone(memory_format=torch.contiguous_format) for key, each in own.items()}
            for name, own in files.items()
        }
    described = (trained.agreement.to_dict(), _structure(trained), trained.history)
    return {
        "graph": graph_text(trained.agreement, trained.settings),
        "sites": sites,
        **dict(zip(_JSON, described, strict=True)),
    }


def listed(notes: Iterable[Finding]) -> dict[str, Any]:
    """A manifest's entries for the findings that may leave the sites."""
    public = released(notes)
    return {"warnings": [*map(str, public)], "findings": [each.to_dict() for each in public]}


def findings_in(manifest: Mapping[str, Any], homes: Iterable[Path] = ()) -> list[Finding]:
    """Those that the sites' folders `homes` keep stand in the place of what was released of them."""
    saved = (each for home in homes if (home / OWN_FINDINGS).exists() for each in read_json(home / OWN_FINDINGS))
    own = [*map(Finding.from_dict, saved)]
    return [*dict.fromkeys([*own, *(each for each in migrations.findings(manifest) if each not in released(own))])]


def read(folder: Path, allow: Collection[str] = ()) -> tuple[Trained, Config, list[Finding]]:
    """The run, its config and its warnings. Sites whose subfolder was left behind are left out."""
    folder = current(folder)
    if not (folder / MANIFEST).is_file():
        reason = (
            "holds an unfinished run: repeat its command to resume it"
            if (folder / UNFINISHED).is_dir()
            else f"is no run folder: it has no {MANIFEST}"
        )
        raise RunFolderError(f"{folder} {reason if folder.exists() else 'does not exist'}.")
    try:
        manifest = read_json(folder / MANIFEST)
        if manifest["format"] not in range(1, FORMAT + 1):
            raise RunFolderError(
                f"{folder} has format {manifest['format']}, and this release reads formats 1 to {FORMAT}. "
                "Upgrade fedcm-lightning."
            )
        checksums.verify(folder, manifest)
        config = migrations.config(
            yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8")), manifest["format"]
        )
        require_allowed(folder, Settings.of(config), allow, manifest["format"])
        homes = {site: folder / "sites" / Path(name).name for site, name in manifest["sites"].items()}
        if not (homes := {site: home for site, home in homes.items() if home.is_dir()}):
            raise RunFolderError(f"{folder / 'sites'} holds no site's subfolder.")
        rowless = [site for site, home in homes.items() if not (home / ROWS).exists()]
        notes = [*findings_in(manifest, homes.values()), *([stand_in_note(rowless)] if rowless else [])]
        return _read_trained(folder, config, homes), config, notes
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError, yaml.YAMLError) as error:
        raise RunFolderError(f"The run folder {folder} is damaged: {type(error).__name__}: {error}") from error


def gather(folders: Sequence[Path]) -> tuple[Trained, list[Finding]]:
    """One run, and all its warnings, from the folders that the sites of one study wrote."""
    manifests = [read_json(folder / MANIFEST) for folder in folders]
    homes = {
        site: folder / "sites" / name
        for folder, manifest in zip(folders, manifests, strict=True)
        for site, name in manifest["sites"].items()
    }
    config = yaml.safe_load((folders[0] / "config.yaml").read_text(encoding="utf-8"))
    return _read_trained(folders[0], config, homes), [
        note for each in manifests for note in findings_in(each, homes.values())
    ]


def amend(folder: Path, notes: Sequence[Finding]) -> None:
    """Replace a finished run's warnings."""
    checksums.write_manifest(folder, read_json(folder / MANIFEST) | listed(notes))


def graph_text(agreement: Agreement, settings: Settings) -> str:
    noise = {name: agreement.noise.get(name, 0.0) for name, column in agreement.schema.items() if not column.levels}
    return agreement.partial.to_text() + as_comment(noise_settings(settings, noise) if settings.graph.discover else "")


def require_allowed(folder: Path | str, settings: Settings, allow: Collection[str], format_: int) -> None:
    """Image networks opened unasked in format 1, and still do there, or where the caller has imported their module."""
    images = [settings.images.encoder.network.target, settings.images.generator.network.target]
    foreign = [each for each in images if format_ > 1 and re.split(r"[:.](?=\w+$)", str(each))[0] not in sys.modules]
    if refused := unlisted([*(each.target for each in (settings.model.networks or {}).values()), *foreign], allow):
        raise RunFolderError(
            f"{folder} names the class {', '.join(refused)}, and opening it would import and run that code. If you "
            f"trust it, allow it: fedcm.load(path, allow={refused!r}), or 'allow=[{','.join(refused)}]'."
        )


def read_agreement(folder: Path) -> Agreement:
    return Agreement.from_dict(read_partial_graph(folder / "graph.txt"), read_json(folder / "schema.json"))


def _read_trained(folder: Path, config: Config, homes: Mapping[str, Path]) -> Trained:
    sites = {
        site: {
            name: load_file(home / name) for name in (MODEL, ROWS, PICTURES) if name == MODEL or (home / name).exists()
        }
        for site, home in homes.items()
    }
    contents = {name: read_json(folder / f"{name}.json") for name in _JSON}
    graph = (folder / "graph.txt").read_text(encoding="utf-8")
    return from_contents(contents | {"graph": graph, "sites": sites}, Settings.of(config))


def joined_contents(parts: Sequence[Mapping[str, Any]], order: Iterable[str]) -> dict[str, Any]:
    """Of processes that each hold some of the sites."""
    sites = {site: each for part in parts for site, each in part["sites"].items()}
    return {**parts[0], "sites": {site: sites[site] for site in order}}


def from_contents(contents: Contents, settings: Settings) -> Trained:
    """Generated rows stand in for those of a site that has none."""
    agreement = Agreement.from_dict(PartialGraph.parse(contents["graph"]), contents["schema"])
    structure, homes = contents["model"], contents["sites"]
    with seeded(0):
        dcm, proxies = _untrained(structure, agreement, settings)
        images = _read_images(structure.get("images", ()), dcm.variables, settings, homes.values())
    weights = [dict(files[MODEL]) for files in homes.values()]
    for path, each in [*dcm.named_modules(prefix="dcm")]:
        if isinstance(each, Generator) and any(f"{path}.critic.coefficients" in site for site in weights):
            each.critic = RankCritic(input_width(dcm.variables, each.inputs))
            blank = each.critic.state_dict(prefix=f"{path}.critic.")  # a site may lack it
            weights = [blank | site for site in weights]
    modules = _modules(dcm, proxies, images.models.values())
    for path, network in [(path, each) for path, each in modules.named_modules() if isinstance(each, Network)]:
        if names := [key for key in weights[0] if key.startswith(f"{path}.grown.")]:
            for key in names:  # sites that grew their own terms have different numbers of them
                for site, each in zip(weights, padded_alike([site[key] for site in weights]), strict=True):
                    site[key] = each
            network.grown = TermPath(**{key.rpartition(".")[2]: weights[0][key] for key in names})
    for key, parameter in modules.named_parameters():
        stored = torch.cat([site[key] for site in weights])
        if stored.shape[2:] != parameter.shape[2:]:
            raise ValueError(f"the shape of {key} doesn't match config.yaml and schema.json")
        parameter.data = stored
    for key, frozen in _frozen(modules).items():
        if weights[0][key].shape[1:] == frozen.shape:  # before format 3, a network's own buffers weren't kept whole
            frozen.copy_(weights[0][key][0])
    for generator in (*proxies, *(each for component in dcm.components for each in component.generators)):
        generator.network.rest_if_unused()
        if "curves" not in structure["proxies"][0]:
            migrations.network(generator.network)
    sites = [
        files.get(ROWS) or stand_in_rows(one_site(dcm, index), agreement.sites[site].rows, settings)
        for index, (site, files) in enumerate(homes.items())
    ]
    own = [
        {key: site[key] for key in OF_ROWS if key in site or key not in ("follow_up", "sizes", REMOVED)}
        for site in map(migrations.rows, sites)
    ]
    by_conditional = {Conditional(each.column, each.inputs): each for each in proxies}
    for module in (dcm, *proxies):
        module.eval()
    return Trained(agreement, settings, tuple(homes), dcm, by_conditional, own, contents["history"], images)


def _read_images(
    wirings: Sequence[Mapping[str, Any]], variables: Variables, settings: Settings, homes: Iterable[Mapping[str, Any]]
) -> TrainedImages:
    """With their real pictures, and with networks that await their weights."""
    if not wirings:
        return TrainedImages()
    real = [files.get(PICTURES, {}) for files in homes]
    return TrainedImages(
        {each["column"]: ImageModel(Wiring(**each), variables, settings.images, 1).eval() for each in wirings},
        {name: torch.cat([site[name] for site in real]) for name in real[0] if all(real)},
    )


def _structure(trained: Trained) -> dict[str, Any]:
    """Spelt out rather than derived again from the graph, so that a later release may wire new models otherwise."""

    def wiring(generators: Iterable[Generator]) -> list[dict[str, Any]]:
        return [
            {"column": each.column, "inputs": each.inputs, "latents": each.scope, "curves": bool(each.network.terms)}
            for each in generators
        ]

    components = [
        {"parents": each.parents, "classes": each.classes, "generators": wiring(each.generators)}
        for each in trained.dcm.components
    ]
    return {
        "order": trained.dcm.order,
        "components": components,
        "proxies": wiring(trained.proxies.values()),
        "images": [asdict(each.wiring) for each in trained.images.models.values()],
    }


def _untrained(structure: Mapping[str, Any], agreement: Agreement, settings: Settings) -> tuple[DCM, list[Generator]]:
    variables = variables_for(agreement, settings)

    def generators(wiring: Sequence[Mapping[str, Any]], classes: int) -> list[Generator]:
        return [
            Generator.untrained(
                Conditional(each["column"], tuple(each["inputs"])),
                variables,
                tuple(each["latents"]),
                classes,
                each.get("curves", False),
            )
            for each in wiring
        ]

    components = [
        Component(generators(each["generators"], each["classes"]), each["parents"], variables, each["classes"])
        for each in structure["components"]
    ]
    return DCM(components, structure["order"]), generators(structure["proxies"], 1)


def _modules(dcm: DCM, proxies: Iterable[Generator], images: Iterable[ImageModel]) -> nn.Module:
    return nn.ModuleDict({"dcm": dcm, "proxies": nn.ModuleList(proxies), "images": nn.ModuleList(images)})


def _frozen(modules: nn.Module) -> dict[str, Tensor]:
    """What the images' networks have without a site axis."""
    kept = modules.state_dict()
    return {key: each for key, each in modules.named_buffers() if key.startswith("images.") and key in kept}


def installed_version() -> str | None:
    try:
        return version("fedcm-lightning")
    except PackageNotFoundError:  # a checkout that was never installed
        return None


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
