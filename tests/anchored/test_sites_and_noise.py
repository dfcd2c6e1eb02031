import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import anchored
from anchored.pooling import pool
from anchored.sites import sites_of

KEEP = {"A": 0.9, "C": 0.6, "E": 0.8}


def lines(result):
    return set(result.to_text().splitlines())


def dropped(table, keep):
    rates = [keep.get(name, 1) for name in table]
    return table * (np.random.default_rng(1).random(table.shape) < rates)


def split(table, sites):
    return [table.iloc[site::sites] for site in range(sites)]


def test_sites_with_different_means_give_the_graph_of_one_table(table, truth):
    sites = [site + 5 * number for number, site in enumerate(split(table, 3))]
    sites[1] = sites[1].iloc[:, ::-1]
    summaries = json.loads(json.dumps([anchored.summarize(site) for site in sites]))
    results = [
        anchored.discover(data) for data in (sites, summaries, {"north": sites[0], 2: summaries[1], 3: sites[2]})
    ]
    assert [lines(result) for result in results] == [truth] * 3
    assert len({result.error_variance for result in results}) == 1


def test_one_summary_stands_for_its_table(table):
    assert anchored.discover(anchored.summarize(table)).grid.equals(anchored.discover(table).grid)


def test_many_tiny_sites_give_an_unbiased_covariance(table):
    assert np.allclose(
        pool(sites_of(split(table[:1200], 300), None), None).covariance.trace(), table[:1200].var().sum(), rtol=0.05
    )


@pytest.mark.parametrize("method", ["score", "frugal_pc"])
@pytest.mark.parametrize("variance", [0.5, {"B": 1.0, "E": 0.4}])
def test_added_noise_is_taken_out(table, truth, method, variance):
    added = {name: variance.get(name, 0) if isinstance(variance, dict) else variance for name in table}
    noisy = table + np.random.default_rng(1).normal(0, np.sqrt(list(added.values())), table.shape)
    result = anchored.discover(noisy, method, noise=anchored.Additive(variance))
    assert lines(result) == truth
    assert result.noise_variance == pytest.approx({name: added[name] + 0.25 for name in table}, abs=0.1)


def test_dropout_is_taken_out_at_each_site(table, truth):
    noise = anchored.Dropout(KEEP)
    sites = [dropped(site + 3 * number, KEEP) for number, site in enumerate(split(table, 2))]
    result = anchored.discover(json.loads(json.dumps([anchored.summarize(site, noise) for site in sites])), noise=noise)
    assert lines(result) == truth
    assert result.noise_variance == pytest.approx(dict.fromkeys(table, 0.25), abs=0.04)
    assert result.grid.equals(anchored.discover(sites, noise=noise).grid)


@pytest.mark.parametrize(("completed", "tolerance"), [(True, 0.04), (False, 0.12)])
def test_both_corrections_for_dropout_restore_the_covariance(table, completed, tolerance):
    noise = anchored.Dropout(KEEP)
    summary = anchored.summarize(dropped(table, KEEP), noise if completed else None)
    assert summary["completed"] == completed
    moments = pool(sites_of(summary, noise), noise)
    assert np.allclose(moments.covariance, table.sort_index(axis=1).cov(), atol=tolerance)
    assert np.allclose(moments.mean, 2, atol=0.05)


def test_true_zeros_are_not_taken_for_dropped_cells(table):
    counts, noise = table.round().clip(lower=0), anchored.Dropout(KEEP)
    moments = pool(sites_of(dropped(counts, KEEP), noise), noise)
    assert np.allclose(moments.covariance, counts.sort_index(axis=1).cov(), atol=0.1)
    with pytest.warns(anchored.DiscoveryWarning, match="from the moments alone"):
        anchored.discover(dropped(counts, KEEP), noise=noise, error_variance=0.3)


def test_another_moment_transform_plugs_in(table, truth):
    gains = np.arange(1.0, 7.0)

    def undo_gains(moments):
        return replace(moments, mean=moments.mean / gains, covariance=moments.covariance / np.outer(gains, gains))

    assert lines(anchored.discover(table.sort_index(axis=1) * gains, noise=undo_gains)) == truth


def test_noise_that_chance_makes_too_large_is_reduced():
    table = anchored.summarize(pd.DataFrame(np.random.default_rng(0).normal(size=(200, 10))))
    with pytest.warns(anchored.DiscoveryWarning, match="leaves almost no variance"):
        assert anchored.discover(table, "pc", noise=anchored.Additive(0.7)).cpdag.number_of_edges() <= 4
