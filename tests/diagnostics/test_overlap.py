from functools import cache

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.config.settings import Query
from fedcm_lightning.diagnostics.overlap import overlap_warnings
from fedcm_lightning.estimands import questions
from fedcm_lightning.federation.batched import Batched

BRIEF = ("federation.rounds=8", "latents.steps=1")  # the grown terms rank the rows, and counts decide


def warnings_of(run, treatment, outcome, values=None, given=None):
    agreement = run._trained.agreement
    settings = questions.contrast(agreement.schema, questions.treatment_names(agreement, treatment), values)
    asked = questions.ask(agreement, settings, Query(outcome=outcome, given=given))
    return overlap_warnings(Batched.of(run._trained), agreement.graph, asked)


@pytest.fixture(scope="module")
def run_of(fit):
    random, rows = np.random.default_rng(0), 3000
    age, other, y, wobble = random.normal(size=(4, rows))
    coin, sex = random.integers(2, size=(2, rows))
    table = pd.DataFrame({"age": age, "other": other, "sex": sex, "Y": y}).assign(
        mild=age + other + random.logistic(size=rows) > 0,
        rare=random.random(rows) < 0.02,
        strict=age + 0.2 * wobble > 0,
        middle=coin * (abs(age) < 0.8),
        men=np.where(sex, age > 0, coin),
        women=coin * (1 - sex),
        arm=np.where(age > 0, coin, random.integers(3, size=rows)),
        dose=age + other + wobble,
        titrated=age + 0.1 * wobble,
        second=np.where(age > 0, 1 - coin, random.integers(2, size=rows)),
        first=coin,
        far=6 * coin + wobble,
        close=coin + wobble,
    )
    return cache(lambda graph: fit(table, graph, "dataset.sites=3", *BRIEF))


def backdoor(*treatments):
    return (
        "; ".join(f"{name} -> {child}" for name in ("age", "other", "sex") for child in (*treatments, "Y"))
        + "".join(f"; {name} -> Y" for name in treatments)
        + "; first -> second" * ("second" in treatments)
    )


@pytest.mark.parametrize(
    ("treatments", "values", "given", "culprit"),
    [
        (["mild"], None, None, None),
        (["rare"], None, None, None),
        (["strict"], None, None, "age"),
        (["middle"], None, None, "age"),
        (["arm"], (0, 1), None, None),
        (["arm"], (0, 2), None, "age"),
        (["dose"], (0, 1), None, None),
        (["titrated"], (0, 1), None, "age"),
        (["men"], None, {"sex": 0}, None),
        (["men"], None, {"sex": 1}, "age"),
        (["women"], None, {"sex": 1}, "sex"),
        (["first", "second"], ((0, 1), (1, 0)), None, None),
        (["first", "second"], ((0, 0), (1, 1)), None, "age"),
    ],
)
def test_a_gap_is_found_where_the_assignment_leaves_one(run_of, treatments, values, given, culprit):
    notes = warnings_of(run_of(backdoor(*treatments)), treatments, "Y", values, given)
    named = ", ".join(f'"{name}"' for name in treatments)
    expected = [f'The groups of {named} don\'t overlap in "{culprit}"'] if culprit else []
    assert [note.split(":")[0] for note in notes] == expected


def test_a_cause_of_the_treatment_alone_needs_no_overlap(run_of):
    assert warnings_of(run_of("age -> strict -> Y; other -> Y"), "strict", "Y") == []


def test_a_mediator_must_overlap_only_at_a_front_door(run_of):
    (note,) = warnings_of(run_of("first -> far -> Y; first <-> Y"), "first", "Y")
    assert 'overlap in "far"' in note
    assert warnings_of(run_of("first -> close -> Y; first <-> Y"), "first", "Y") == []
    assert warnings_of(run_of("first -> far -> Y; first -> Y"), "first", "Y") == []


def test_a_site_without_treated_rows_is_a_gap_unless_it_shares_the_outcome(fit):
    random = np.random.default_rng(0)
    tables = [pd.DataFrame({"T": random.random(400) < share, "Y": random.normal(size=400)}) for share in (0, 0.5, 0.5)]
    assert warnings_of(fit(tables, "T -> Y", *BRIEF), "T", "Y") == []
    (note,) = warnings_of(fit(tables, "T -> Y", "federation.share=[]", *BRIEF), "T", "Y")
    assert "overlap in the site" in note


@pytest.mark.parametrize(("file", "gaps"), [("nsw_treated_psid_controls.csv", 1), ("nsw_dw.csv", 0)])
def test_lalonde(fit, public_data, file, gaps):
    table = pd.read_csv(public_data / "lalonde" / file)
    graph = f"b = {', '.join(table.columns[1:-1])}\nb -> treat -> re78\nb -> re78"
    assert len(warnings_of(fit(table, graph, "dataset.sites=3", *BRIEF), "treat", "re78")) == gaps
