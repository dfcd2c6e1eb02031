"""A site's policy file: its table, and what it lets a study ask."""

import re
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from fedcm_lightning.config.classes import unlisted
from fedcm_lightning.config.section import Section
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.deployment.kits import POLICY, TEMPLATE
from fedcm_lightning.errors import ConfigError, PolicyError, closest
from fedcm_lightning.tables import TableSettings
from fedcm_lightning.tables.declared import encoders
from fedcm_lightning.tables.labels import listing, name_key
from fedcm_lightning.tables.readers.databases import DUCKDB, is_server
from fedcm_lightning.tables.settings import INTERNAL

_SET_BY_THE_STUDY = ("name", "site_column", "sites", "types", "per_site", "cluster", "unit", *INTERNAL)
READING = [each.name for each in fields(TableSettings) if each.name not in _SET_BY_THE_STUDY]
_DEFAULTS = yaml.safe_load(TEMPLATE.read_text(encoding="utf-8"))

_UPGRADE = (
    "A policy written for release 0.1.0 needs three steps, which docs/changelog.md explains: list `columns`, or write "
    "`columns: all`; name the sites' `key` from fedcm-key, or write `secure_aggregation: false`; and run fedcm-approve "
    "for each study, or write `approval: none`."
)

Names = Literal["all"] | list[str]


class Budget(Section):
    epsilon: PositiveFloat
    delta: PositiveFloat


class Policy(Section):
    dataset: dict[str, Any]
    share: Names
    columns: Names
    approval: Literal["each", "none"]
    discovery: bool
    checks: bool
    answers: bool
    allow: list[str]
    encoders: list[str]
    smallest_count: PositiveInt
    budget: Budget | None
    key: str | None
    secure_aggregation: bool
    fewest_sites: Annotated[int, Field(ge=2)]
    keep_payloads: bool

    @classmethod
    def read(cls, kit: Path) -> "Policy":
        """Its paths are made to start from the kit."""
        file = kit / POLICY
        try:
            stated = yaml.safe_load(file.read_text(encoding="utf-8-sig")) or {}
            known = isinstance(stated, dict) and stated.keys() <= _DEFAULTS.keys()
            upgrade = f" {_UPGRADE}" if known and "approval" not in stated else ""
            if known and stated.get("columns") is None:
                raise ConfigError(f"{file}: set columns to those that a study may read. It has no default.{upgrade}")
            policy = cls.model_validate(_DEFAULTS | stated if isinstance(stated, dict) else stated)
        except (yaml.YAMLError, UnicodeError) as error:
            raise ConfigError(f"{file} isn't YAML in UTF-8: {error}") from error
        except ValidationError as error:
            raise ConfigError(f"{file}: {_fault(error)}") from error
        if unknown := [key for key in policy.dataset if key not in (*READING, "database")]:
            raise ConfigError(f'{file}: dataset takes no "{unknown[0]}"{closest(unknown[0], READING)}.')
        dataset = _located(policy.dataset, kit, file)
        key = policy.key and (kit / Path(policy.key).expanduser()).resolve()
        advice = f"{file}: set key to the file that one of the sites made with fedcm-key."
        if policy.secure_aggregation and not key:
            raise ConfigError(f"{advice}{upgrade}")
        if key and not key.is_file():
            raise ConfigError(f"{advice} {key} is no file.")
        if key and key.is_relative_to(kit.resolve()):
            raise ConfigError(
                f"{file}: keep the key outside the kit. The coordinator made the kit and all it came with."
            )
        return policy.model_copy(update={"dataset": dataset, "key": key and str(key)})

    @property
    def origin(self) -> str:
        """What the site serves, without any password."""
        database = self.dataset.get("database")
        return (
            re.sub(r"//[^/]*@|\?.*", lambda found: "//" * found[0].startswith("/"), database)
            if database
            else self.dataset["path"]
        )

    @property
    def reading(self) -> dict[str, Any]:
        """The entries of `dataset` that go into a run's config."""
        return {key: each for key, each in self.dataset.items() if key not in ("database", "query")}

    def admit(self, columns: Collection[str], shared: Collection[str], private: bool) -> None:
        """Refuse a study that reads or shares too much. Mechanisms go by column: the study names the nodes."""
        if beyond := _beyond([each for each in columns if each != self.dataset.get("person")], self.columns):
            raise PolicyError(f"it doesn't let a study read {listing(beyond)} (`columns`)")
        if beyond := _beyond(shared, self.share):
            offered = listing(self.share) or "none"
            raise PolicyError(f"it doesn't share the mechanism of {listing(beyond)} (`share` has {offered})")
        if self.budget and not private:
            raise PolicyError("it admits only studies with differential privacy (`budget`). Set privacy.epsilon")

    def admit_classes(self, settings: Settings) -> None:
        if refused := unlisted(settings.classes, self.allow):
            raise PolicyError(f"it doesn't let a study name the class {listing(refused)} (`allow`)")
        models = [*encoders(settings.dataset.types), *settings.images.pretrained]
        if refused := [each for each in models if each not in self.encoders]:
            raise PolicyError(f"it doesn't let a study load the model {listing(refused)} (`encoders`)")

    def admit_aggregation(self, secure: bool) -> None:
        if self.secure_aggregation and not secure:
            raise PolicyError(
                "it admits only studies with secure aggregation (`secure_aggregation`). Set privacy.secure_aggregation"
            )
        if secure and self.key is None:
            raise PolicyError(
                "it has no `key` for secure aggregation, which is a launch's default. One site makes it, with "
                "fedcm-key. Or launch with privacy.secure_aggregation=false"
            )

    def consents(self, kind: str) -> bool:
        """To a kind of statistic: "study" is what training itself needs."""
        return {"study": True, "discovery": self.discovery, "checks": self.checks, "answers": self.answers}[kind]


def _located(dataset: dict[str, Any], kit: Path, file: Path) -> dict[str, Any]:
    def located(name: object) -> str:
        return str(kit / Path(str(name or "")).expanduser())

    path, database, query = (dataset.get(key) for key in ("path", "database", "query"))
    if path and database:
        raise ConfigError(f"{file}: set dataset.path or dataset.database, not both.")
    if not database and str(path).lower().endswith(DUCKDB):
        path, database = None, path
    if bool(database) != bool(query):
        raise ConfigError(
            f"{file}: a dataset.database goes with a dataset.query, the SELECT that gives this site's table."
        )
    found = {"query": located(query) if str(query).lower().endswith(".sql") else query, "path": None} if query else {}
    if database and is_server(str(database)):
        return dataset | found
    if not Path(own := located(database or path)).is_file():
        raise ConfigError(f"{file}: set dataset.path to this site's table, or dataset.database. {own} is no file.")
    return dataset | found | {"database" if database else "path": own}


def _beyond(asked: Collection[str], allowed: Names) -> list[str]:
    return [] if allowed == "all" else sorted(name for name in asked if name_key(name) not in map(name_key, allowed))


def _fault(error: ValidationError) -> str:
    fault = error.errors()[-1]
    key = str(fault["loc"][0]) if fault["loc"] else "the file"
    if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
        return f'there is no setting "{key}"{closest(key, _DEFAULTS)}.'
    return f"{key} can't be used: {fault['msg']} ({'.'.join(map(str, fault['loc'][:2]))})."
