"""Tables that the linear Gaussian model doesn't fit."""

import json

import numpy as np
import pandas as pd
import pytest
from causallearn.search.ConstraintBased.FCI import fci

import anchored
from benchmarks import discovery_cases as cases
from benchmarks import discovery_tables as tables
from benchmarks.discovery_data import Simulation, distance
from benchmarks.discovery_hidden import Confounded, mark_distance, our_marks, peer_marks

pytestmark = pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")

SEEDS = pytest.mark.parametrize("seed", range(3))


def joined(graph):
    return {"".join(sorted(edge)) for edge in graph.cpdag.edges}


def says(result, words):
    return any(words in warning for warning in result.warnings)


@SEEDS
def test_a_hidden_confounder_is_suspected_and_with_hidden_found(seed):
    known = {"tiers": [["A", "B"], ["X"], ["Y"]], "error_variance": 0}
    assert says(anchored.discover(cases.confounded(seed), **known), 'hidden confounder of "X - Y"')
    found = anchored.discover(cases.confounded(seed), hidden=True, **known)
    assert set(found.pag) == {("A", "o->", "X"), ("B", "o->", "Y"), ("X", "<->", "Y")}


@SEEDS
def test_a_shared_curve_makes_no_edge(seed):
    result = anchored.discover(cases.bent(seed))
    assert joined(result) == {"MX", "XY", "WY"}
    assert result.model == "additive" and says(result, "nonlinear")


@SEEDS
def test_nor_does_it_where_the_sites_see_different_parts_of_the_curve(seed):
    north, south = cases.bent(seed)
    assert joined(anchored.discover([north, south[(south.X > 0) | (south.index % 2 == 0)]])) == {"MX", "XY", "WY"}


@pytest.mark.parametrize("seed", range(6))
def test_the_triangle_is_found_or_is_a_rival(seed):
    result = anchored.discover(cases.triangle(seed))
    assert any(joined(each) == {"CT", "CY", "TY"} and each.error_variance < 0.05 for each in (result, *result.rivals))
    assert result.warnings


@SEEDS
def test_a_label_without_order_is_joined_to_its_effects(seed):
    assert joined(anchored.discover(cases.labelled(seed))) == {"GX", "GY"}


@SEEDS
def test_long_tails_and_a_wild_row_make_no_edges(seed):
    skewed, wild = (anchored.discover(case(seed)) for case in (cases.long_tailed, cases.wild))
    assert not joined(skewed) and skewed.model == "copula"
    assert not joined(wild) and says(wild, "left out 1 of its rows")


@SEEDS
def test_slopes_that_cancel_between_sites_keep_their_edge(seed):
    result = anchored.discover(cases.opposed(seed))
    assert joined(result) == {"XY"} and says(result, 'disagree about the slope of "X - Y"')


def test_gaussian_rows_keep_the_linear_model_and_a_clear_graph_has_no_rival_without_its_edges(table, truth):
    result = anchored.discover([table[::2], table[1::2]])
    assert result.model == "linear" and set(result.to_text().splitlines()) == truth
    assert result.rivals and all(joined(result) <= joined(each) for each in result.rivals)


def test_cells_missing_by_another_column_and_a_column_that_a_site_lacks(table, truth):
    lost = np.random.default_rng(1).random(table.shape) < np.where(table[["C"]] > 2, 0.35, 0.05) * (
        table.columns != "C"
    )
    gappy = table.mask(lost)
    summaries = [
        json.loads(json.dumps(anchored.summarize(each))) for each in (gappy[::2], gappy[1::2].drop(columns="F"))
    ]
    result = anchored.discover(summaries)
    assert set(result.to_text().splitlines()) == truth and result.rows == len(table)
    assert result.error_variance == pytest.approx(0.25, abs=0.1)


def test_a_pair_that_is_seldom_seen_together_is_tested_on_its_own_few_rows():
    """On 40 shared rows, chance gives a correlation that would be a sure edge on all 4,000."""
    for seed in range(5):
        table = pd.DataFrame(np.random.default_rng(seed).normal(size=(4000, 3)), columns=[*"ABC"])
        table.loc[:1979, "A"], table.loc[2020:, "B"] = np.nan, np.nan
        assert not joined(anchored.discover(table))


@pytest.mark.parametrize("kind", [tables.skewed, tables.nonlinear, tables.mixed])
def test_random_models_of_other_kinds_come_out_nearly_right(kind):
    models = [Simulation.draw(8, 2, seed) for seed in range(4)]
    found = [anchored.discover(kind(model, 4000)).cpdag for model in models]
    wrong = [
        distance(each.to_undirected(), model.cpdag.to_undirected()) for each, model in zip(found, models, strict=True)
    ]
    assert sum(wrong) <= 0.1 * sum(np.count_nonzero(model.weights) for model in models)


def test_partial_ancestral_graphs_are_as_near_the_truth_as_those_of_fci():
    ours = theirs = 0
    for seed in range(4):
        table = (model := Confounded.draw(8, 2, seed, hidden=2)).table(10_000)
        ours += mark_distance(our_marks(anchored.discover(table, hidden=True), list(table)), model.marks)
        theirs += mark_distance(peer_marks(fci(table.to_numpy(), alpha=0.01, show_progress=False)[0]), model.marks)
    assert ours <= theirs
