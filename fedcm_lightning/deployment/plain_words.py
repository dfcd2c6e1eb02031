"""A study or a question as a site reads it before approving it. The site writes this from what it would compute."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.tables.declared import wide_columns
from fedcm_lightning.tables.design import columns_to_read
from fedcm_lightning.tables.settings import as_list

_TABLES = "counts, means and effects by arm and by covariate, and this site's own answer"


def heading(task: Task, asker: str) -> list[str]:
    return [f"Study {task.name}", f"Who asks: {asker}", f"Sites: {', '.join(task.sites)}"]


def study(task: Task, settings: Settings, policy: Policy, defaults: Config) -> list[str]:
    columns = columns_to_read(settings.dataset, task.columns) or policy.columns
    held = f", of which {settings.holdout:.0%} are only scored" * bool(settings.holdout)
    weighted = f' that have a weight above 0 in "{settings.dataset.weights}"' * bool(settings.dataset.weights)
    eligible = settings.dataset.where and f"those with {' AND '.join(as_list(settings.dataset.where))}"
    usual = {name: defaults[name] for name in (*task.settings, "anchored")} | {"dataset": dict.fromkeys(task.dataset)}
    engine = task.settings["federation"].get("engine")  # no site reads it
    usual["federation"] = usual["federation"] | {"engine": engine}
    changed = [*_changes(task.settings | {"dataset": task.dataset, "anchored": task.anchored}, usual)]
    return [
        f"Columns: {'all that the table has' if columns == 'all' else ', '.join(columns)}",
        f"Rows: {eligible or 'all'} of {policy.origin}{weighted}{held}",
        *(f"Derived column: {name} = {text}" for name, text in (settings.dataset.derive or {}).items()),
        f"Graph: {'; '.join(task.graph.splitlines()) if task.graph else 'it is to be discovered'}",
        *(f"Will be sent: {each}" for each in _sent(task, settings, policy)),
        *_protection(settings, policy),
        f"Settings that aren't the defaults: {', '.join(changed) or 'none'}",
    ]


def launched(query: Query) -> list[str]:
    more = {key: each for key, each in query.arguments.items() if key not in ("treatment", "outcome", "given")}
    among = f"the people with {json.dumps(query.given, ensure_ascii=False)}" if query.given else "everyone"
    stated = f" ({', '.join(f'{key}={each}' for key, each in more.items())})" * bool(more)
    return question(f"Effect on {query.outcome} of {query.treatment}, among {among}{stated}.")


def question(text: str) -> list[str]:
    return [f"Question: {text}", f"Will be sent for it: sums that give its answer, {_TABLES}"]


def context(settings: Settings, policy: Policy, approved: Sequence[str]) -> list[str]:
    """For a further question: what it could be subtracted from, and how it is protected."""
    lines = (line.strip() for text in approved for line in text.splitlines())
    earlier = dict.fromkeys(
        line.replace("Question:", "Asked before:", 1) for line in lines if line.startswith("Question:")
    )
    return [*earlier, *_protection(settings, policy)]


def printable(lines: list[str]) -> str:
    """The coordinator chose some of the words, and they mustn't steer a terminal or forge a line."""
    return "\n  ".join("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) for line in lines)


def _sent(task: Task, settings: Settings, policy: Policy) -> Iterator[str]:
    yield "the number of rows, and for each column its labels, counts, moments, groups of quantiles and missing cells"
    yield "sums of random signs over the rows or clusters, and a digest of the table, to find those that sites share"
    for name in wide_columns(settings.dataset.types):
        yield f"for {name}: its common codes, and sums of its features times its neighbours in the graph"
    if settings.dataset.where and policy.checks:
        yield "how many people each criterion removed"
    if controls := settings.dataset.negative_controls:
        yield f"with each question that is approved, the same sums for the negative controls {', '.join(controls)}"
    if task.graph is None:
        yield "the covariances of the columns"
    if shared := task.shared if task.graph else settings.federation.share:
        names = shared if isinstance(shared, str) else ", ".join(shared)
        if not settings.private:
            yield f"cross-products of the causes, and blurred sums of what is left unexplained, for: {names}"
        yield f"in each round and for each fold, the weights and optimiser moments of the mechanisms of: {names}"
        if settings.federation.tuning_rounds and not settings.private:
            yield "their losses on held-out rows"
    if policy.checks and not settings.private:
        yield "losses, histograms, and the sums and tests behind the study's warnings"


def _protection(settings: Settings, policy: Policy) -> list[str]:
    privacy = settings.privacy
    read = (
        f"The coordinator reads totals over {policy.fewest_sites} sites or more, and a few numbers about each site. "
        "One of the sites, maybe this one, decrypts the totals and reads the others' summaries."
        if privacy.secure_aggregation
        else "There is NO secure aggregation, so the coordinator reads this site's own sums and weights."
    )
    hidden = (
        f"All of it has noise, for differential privacy with epsilon {privacy.epsilon:g} at delta {privacy.delta:g}."
        if settings.private
        else f"Labels, counts and sums of fewer than {policy.smallest_count} people are withheld. There is no "
        "differential privacy, so a very unusual person may still show in the totals."
    )
    return [f"Protection: {read}", f"Protection: {hidden}"]


def _changes(stated: Mapping[str, Any], usual: Mapping[str, Any], path: str = "") -> Iterator[str]:
    for key, each in stated.items():
        if isinstance(each, dict) and isinstance(usual.get(key), dict):
            yield from _changes(each, usual[key], f"{path}{key}.")
        elif each != usual.get(key):
            yield f"{path}{key}={json.dumps(each, ensure_ascii=False)}"
