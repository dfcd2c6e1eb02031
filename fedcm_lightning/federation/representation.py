"""Learning what a wide column tells about each of its neighbours in the graph, without pooling its cells.

An effect is right if the scores hold all that the column tells about its children, or about its parents. So there is a
score for each, as there is a prognostic score and a propensity score. It is a regression on the column's features,
beside the neighbour's other causes and within each site. Conjugate gradients solve it, and stopping them early shrinks
it, as in partial least squares (Wold, 1975). One learner reads all the lines, one takes most of them to be idle, and
one reads the curves. They are stacked by how well they predict the folds that they didn't see. Where the curves find
something, their axes are turned toward it, and the regressions are solved again.

The column may also change what another cause does, as it does where a treatment suits some people better. So what the
first scores leave is regressed on the features times each other cause, and a score that finds something is kept too.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.optimize import nnls

from fedcm_lightning.errors import ConfigError, some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.dictionaries import dictionary_of, turned
from fedcm_lightning.federation.gradients import WideRegressions
from fedcm_lightning.federation.rare_codes import RareCodes, in_rare_codes
from fedcm_lightning.federation.wide_sums import (
    Fits,
    channels_of,
    plain_variables,
)
from fedcm_lightning.tables import Schema, pretrained
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.declared import declared_type, encoder_of, entry_for
from fedcm_lightning.tables.representation import with_scores
from fedcm_lightning.tables.types.scores import AXES, FOUND, Score, as_text
from fedcm_lightning.tables.types.vector import Vector
from fedcm_lightning.tables.types.wide import Wide

MOST_OTHERS, MOST_TARGETS = 24, 16  # columns
MOST_PRODUCTS, MOST_MODERATED = 2**17, 6  # features times the pairs that are screened; and the pairs that are solved
MOST_TURNS, LEAST_GAIN = 6, 2 * AXES  # a turn sees all the folds, so it gains about AXES squares of pure noise


def represented(federation: Federation, agreement: Agreement) -> Agreement:
    """With scores for each wide column, and for each picture that has effects, in the order of the graph."""
    for name, column in [*agreement.schema.items()]:
        if isinstance(column, Wide):
            agreement = with_scores(agreement, name, _scores(federation, agreement, column))
        elif name in agreement.schema.images and (encoder := _picture_encoder(federation, agreement, name)):
            read = Vector(name, "image", pretrained.width(encoder))
            agreement = with_scores(agreement, name, _scores(federation, agreement, read, encoder))
    return agreement


def _picture_encoder(federation: Federation, agreement: Agreement, name: str) -> str | None:
    """Unless one is named, none where the picture links no two columns, or where the sites may not learn together."""
    declared, graph = declared_type(name, federation.settings.dataset.types), agreement.graph
    if "encoder" not in declared.options:
        try:
            if len(_neighbours(agreement, name)[0]) < 2 or not graph.children(graph.node_of(name)):
                return None
        except ConfigError:
            return None
    return encoder_of(declared)


def _neighbours(agreement: Agreement, name: str) -> tuple[dict[str, list[str]], list[str]]:
    """The columns that get a score, each with its other causes; and those of them that precede the wide column."""
    graph, schema = agreement.graph, agreement.schema
    plain = [each for each in schema if not isinstance(schema[each], Wide) and schema[each].kind != "image"]

    def causes(node: str) -> list[str]:
        return [each for each in plain if graph.node_of(each) in graph.pillow(node)]

    # What it causes through a later wide column is learned from it too.
    readers, wide = {graph.node_of(name)}, {graph.node_of(each) for each in schema if isinstance(schema[each], Wide)}
    for node in graph.nodes:
        readers |= {node} if node in wide and not readers.isdisjoint(graph.pillow(node)) else set()
    after = [each for each in plain if not readers.isdisjoint(graph.pillow(graph.node_of(each)))]
    # A block of covariates has no bearing on an effect through the column unless the treatment is among them.
    before = [each for each in causes(graph.node_of(name)) if graph.columns(graph.node_of(each)) == (each,)]
    targets = {each: [own for own in causes(graph.node_of(name)) if own != each] for each in before}
    targets |= {each: causes(graph.node_of(each)) for each in after}
    if not 0 < len(targets) <= MOST_TARGETS:
        raise ConfigError(
            f'"{name}" is read for what it tells about its neighbours in the graph, of which it needs 1 to '
            f"{MOST_TARGETS} that are numbers, labels or times. It has {len(targets)}."
        )
    # Single nodes come first, since the treatment is one.
    targets = {
        each: sorted(own, key=lambda other: len(graph.columns(graph.node_of(other))))[:MOST_OTHERS]
        for each, own in targets.items()
    }
    if local := sorted({name, *targets, *(other for own in targets.values() for other in own)} - agreement.shared):
        raise ConfigError(
            f'The scores of "{name}" are learned from all the sites, so add {some(local)} to federation.share.'
        )
    return targets, before


def _scores(federation: Federation, agreement: Agreement, column: Wide, encoder: str = "") -> list[Score]:
    targets, before = _neighbours(agreement, name := column.name)
    plain = [agreement.schema[each] for each in dict.fromkeys([*targets, *chain(*targets.values())])]
    dictionary, entry = dictionary_of(federation, column), entry_for(name, federation.settings.dataset.types)
    blank = Score(
        name,
        of=name,
        declared={name: dict(entry) | {"columns": column.parts.splitlines()} if column.parts else entry},
        described=column.describe(),
        dictionary=asdict(dictionary),
        encoder=encoder,
    )

    schema = Schema(plain)
    shares = {each: agreement.shares[each] for each in schema if each in agreement.shares}
    variables = plain_variables(schema, shares, federation.settings)
    owners = [each for each, variable in variables.items() for _ in range(channels_of(variable))]
    numbers = (owners[: at + 1].count(each) for at, each in enumerate(owners))
    titles = [each + f" {number}" * (number > 1) for each, number in zip(owners, numbers, strict=True)]
    arguments = {"column": name, "dictionary": dictionary, "columns": schema.to_dict(), "shares": shares}

    chosen = [at for at, each in enumerate(owners) if each in targets]
    causes = {at: [other in targets[owners[at]] for other in owners] for at in chosen}
    blanks = [
        replace(blank, name=f"{name} for {titles[at]}", target=owners[at], precedes=owners[at] in before)
        for at in chosen
    ]
    found = _turning(federation, arguments, chosen, np.array([*causes.values()]), blanks)

    pairs = [(at, by) for at in chosen if owners[at] not in before for by in np.flatnonzero(causes[at]).tolist()]
    pairs.sort(key=lambda pair: targets[owners[pair[0]]].index(owners[pair[1]]))
    if not (pairs := pairs[: max(MOST_MODERATED, MOST_PRODUCTS // dictionary.size)]):
        return found
    arguments |= {"columns": Schema([*plain, *found]).to_dict(), "by": [by for _, by in pairs]}
    others = np.array([[*causes[at], *(each.target == owners[at] for each in found)] for at, _ in pairs])
    problem = WideRegressions(federation, arguments, [at for at, _ in pairs], others)
    if not len(kept := np.flatnonzero(problem.promising())[:MOST_MODERATED]):
        return found
    problem.keep(kept)
    blanks = [
        replace(blank, name=f"{name} for {titles[at]} by {titles[by]}", target=owners[at], by=owners[by])
        for at, by in (pairs[each] for each in kept)
    ]
    solved = zip(_solved(problem, blanks), problem.rows, strict=True)
    return found + [each for each, rows in solved if each.explained * rows > FOUND]


def _turning(
    federation: Federation, arguments: dict[str, Any], targets: list[int], causes: np.ndarray, blanks: list[Score]
) -> list[Score]:
    """The scores, solved again on turned axes for as long as that gains more than the turn could fit of the noise."""
    problem = WideRegressions(federation, arguments, targets, causes)
    found = last = [*_solved(problem, blanks)]
    for _ in range(MOST_TURNS):
        if not (dictionary := turned(problem.dictionary, last)):
            break
        problem = WideRegressions(federation, arguments | {"dictionary": dictionary}, targets, causes)
        last = [*_solved(problem, [replace(each, dictionary=asdict(dictionary)) for each in blanks])]
        before, after = (np.array([1 - each.explained for each in scores]) for scores in (found, last))
        if (problem.rows * (1 - after / before)).max() < LEAST_GAIN:
            break
        found = [max(pair, key=lambda each: each.explained) for pair in zip(found, last, strict=True)]
    return found


def _solved(problem: WideRegressions, blanks: list[Score]) -> Iterator[Score]:
    weights = problem.solved()
    sums = problem.total(Fits, learners=weights.shape[2], weights=problem.packed(weights))
    rows, across = max(1.0, float(sums["rows"])), problem.with_targets(weights)
    mixtures, shares = map(np.array, zip(*map(_stacked, sums["products"], across, problem.squares), strict=True))
    stacked, rare = np.einsum("ptlf,tl->ptf", weights, mixtures), np.zeros(len(shares))
    products = np.einsum("ptf,psf->ts", stacked, problem.by_fold, dtype=np.float64)
    correlations = products / np.sqrt(np.outer(shares * problem.squares + 1e-12, problem.squares))
    if not (problem.dictionary.width or blanks[0].by):
        pairs = problem.total(RareCodes, learners=1, weights=problem.packed(stacked[:, :, None]), others=problem.others)
        rare = in_rare_codes(pairs, (1 - shares) * problem.squares / problem.rows.clip(min=1))
    # A well-shrunk regression misses as much of its signal as it has fitted of the noise.
    lost = (problem.optimism(weights) * mixtures).sum(1).clip(min=0)
    signals = shares * problem.squares + lost + rare + 1e-12
    for index, (mixture, explained) in enumerate(zip(mixtures, shares.tolist(), strict=True)):
        offsets = mixture @ sums["sums"][index] / rows
        variance = float(mixture @ sums["squares"][index] @ mixture) / rows - offsets.mean() ** 2
        of_lines = _stacked(sums["products"][index, :2, :2], across[index][:2], problem.squares[index])[1]
        yield replace(
            blanks[index],
            std=math.sqrt(variance) if variance > 1e-12 else 1.0,
            weights=as_text(stacked[:, index]),
            offsets=tuple(offsets.tolist()),
            explained=explained,
            curved=1 - of_lines / explained if explained else 0.0,
            noise=float(lost[index] / signals[index]),
            correlations={each.name: float(own) for each, own in zip(blanks, correlations[index], strict=True)},
            rare=float(rare[index] / signals[index]),
        )


def _stacked(gram: np.ndarray, across: np.ndarray, squares: float) -> tuple[np.ndarray, float]:
    """From the products of the learners' predictions and the target: their weights, and the share that they explain."""
    root = np.linalg.cholesky(gram + (1e-6 * gram.trace() + 1e-12) * np.eye(len(gram))).T
    mixture = nnls(root, np.linalg.solve(root.T, across))[0]
    mixture = mixture if mixture.any() else np.eye(len(gram))[0]  # a score must vary
    return mixture, max(0.0, float((2 * across - gram @ mixture) @ mixture / squares))
