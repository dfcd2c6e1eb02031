from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import anchored
from anchored import Additive, Dropout

BAD_DATA = {
    "constant": (lambda table: table.assign(K=0.1), r'constant within each site: "K"\.'),
    "constant in each site": (lambda table: [table.assign(K=1), table.assign(K=2)], 'constant within each site: "K"'),
    "collinear": (lambda table: table.assign(K=table.A - 2 * table.D).round(5), r'collinear: "A", "D", "K"\.'),
    "few rows": (lambda table: table[:5], 'too few rows for the 6 columns "A", "B"'),
    "tiny site": (lambda table: {"north": table, "south": table[:2]}, 'Site "south" has 2 rows'),
    "infinite": (lambda table: table.assign(C=np.inf), 'infinite cells in "C"'),
    "one label": (lambda table: table.assign(ward="north"), 'constant within each site: "ward"'),
    "date": (lambda table: table.assign(day=pd.Timestamp(0)), 'dates or other objects in "day"'),
    "identifier": (lambda table: table.assign(id=table.index.astype(str)), '20000 different labels in "id"'),
    "two types": (lambda table: [table, table.assign(A=np.where(table.A > 2, "hi", "lo"))], 'labels in "A" and others'),
    "repeated name": (lambda table: table.rename(columns={"B": "A"}), 'several columns named "A"'),
    "too wide": (lambda _: pd.DataFrame(np.zeros((3, 501))), "501 columns"),
    "no sites": (lambda _: [], "no sites"),
    "array": (lambda table: table.to_numpy(), "Give a pandas DataFrame"),
    "broken summary": (lambda table: anchored.summarize(table) | {"sums": [1.0]}, "is no summary"),
    "impossible summary": (lambda table: anchored.summarize(table) | {"count": 0}, "that no table gives"),
}


@pytest.mark.parametrize(("spoil", "message"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data_are_refused_by_name(table, spoil, message):
    with pytest.raises(anchored.DiscoveryError, match=message):
        anchored.discover(spoil(table))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": Additive(1.4)}, r'larger than the variance of "A", "D"\.'),
        ({"noise": Additive({"A": 1.1, "B": 1.1})}, 'variance of a weighted sum of "A", "B"'),
        ({"error_variance": 9}, "larger than the variance"),
        ({"noise": Additive({"G": 1})}, 'names "G", which is no column'),
        ({"noise": Dropout({"C": 0.8})}, 'fewer zeros in "C"'),
        ({"noise": lambda moments: moments.covariance}, "must return anchored.Moments"),
        ({"noise": lambda moments: replace(moments, covariance=moments.covariance - np.eye(6))}, "a weighted sum of"),
        ({"noise": 0.5}, "Give Additive"),
        ({"method": "ges"}, 'no method "ges"'),
        ({"model": "trees"}, 'no model "trees"'),
        ({"model": "additive", "method": "pc"}, 'the method "score" alone'),
        ({"model": "copula", "noise": Additive(0.1)}, "takes no stated noise"),
        ({"hidden": [("A", "B")]}, "known confounders go in `confounded`"),
        ({"alpha": 5}, "alpha is 5"),
        ({"resamples": -1}, "resamples is -1"),
        ({"error_variance": -1}, "error_variance is -1"),
    ],
)
def test_bad_settings_are_refused(table, settings, message):
    with pytest.raises(anchored.DiscoveryError, match=message):
        anchored.discover(table, **settings)


@pytest.mark.parametrize(
    ("kind", "value"), [(Additive, -1), (Additive, np.nan), (Additive, [1, 2]), (Dropout, 0), (Dropout, {"A": 80})]
)
def test_impossible_noise_is_refused(kind, value):
    with pytest.raises(anchored.DiscoveryError, match="or a mapping from column names"):
        kind(value)


def test_numbers_in_other_dtypes_give_the_same_summary(table):
    whole = table[:50].round().assign(flag=table.A > 2)
    assert anchored.summarize(whole.convert_dtypes().astype({"A": object})) == anchored.summarize(whole.astype(float))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(D=table.D * 1e6), 'scales differ widely: "D" spreads'),
        (lambda table: table / table.std(), "standardised"),
        (lambda table: table[["A", "B"]], "poorly determined: values from 0 to"),
        (lambda table: table[["C", "E", "F"]], "saves at most one edge"),
    ],
)
@pytest.mark.parametrize("method", ["score", "frugal_pc"])
def test_warnings_are_raised_and_kept_in_the_result(table, method, change, message):
    with pytest.warns(anchored.DiscoveryWarning) as raised:
        result = anchored.discover(change(table), method)
    assert tuple(str(each.message) for each in raised) == result.warnings
    assert any(message in warning for warning in result.warnings)


@pytest.mark.filterwarnings("ignore::anchored.DiscoveryWarning")
def test_an_undetermined_error_variance_is_zero(table, method):
    assert anchored.discover(table[["A", "B"]], method).error_variance == 0
