"""Random launches, types and questions, put to sites at which one person's cells are marked."""

import json
from contextlib import suppress
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.errors import FedcmError
from tests.deployment.test_leaks import BRIEF, left

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

WORD, NUMBER, AGE = "Zqmarker", 0.7318265, 65
TYPES = {
    "ward": [None, None, "categorical", "{type:categorical,levels:[a,b,c]}", "binary"],
    "dose": [None, None, "continuous", "positive", "categorical", "{type:bounded,low:0,high:0.7}", "zero_inflated"],
    "age": [None, None, "continuous", "count", "ordinal", "{type:bounded,low:0,high:65}"],
    "Y": [None, "continuous"],
    "name": ["categorical", None],
    "D": [f"{{type:survival,time:{time},event:{event}}}" for time, event in [("days", "cause")] * 2 + [("Y", "name")]],
}


def table(random, marked, visits):
    """The marked person comes first, and alone has their age, their labels and their dose."""
    person = np.repeat(np.arange(people := int(random.integers(50, 90))), visits)
    age, t = random.choice([*range(55, AGE), *range(AGE + 1, 75)], people)[person], random.integers(2, size=people)
    rows = pd.DataFrame({"name": [f"P{marked}x{each}" for each in person], "age": age, "T": t[person]}).assign(
        ward=random.choice([*"abc"], people)[person],
        dose=random.choice([[0.0, 0.25, 0.5], random.random(99)][random.integers(2)], len(person)),
        cause=random.choice(["censored", "heart"], len(person)),
        days=random.integers(1, 300, len(person)),
        Y=t[person] + random.normal(5, 1, len(person)),
    )
    if marked:
        rows.loc[person == 0, ["name", "ward", "cause", "age", "dose", "Y"]] = WORD, WORD, WORD, AGE, NUMBER, 7 * NUMBER
    return rows


def study(random, columns):
    """The graph and the settings of a launch."""
    types = {name: random.choice(TYPES[name]) for name in columns if name in TYPES}
    chosen = {
        "dataset.types": "{" + ",".join(f"{name}:{each}" for name, each in types.items() if each) + "}",
        "dataset.cluster": random.choice(["null", "null", "name", "days"]),
        "holdout": random.choice([0, 0, 0.2 + random.integers(4) / 80]),
        "federation.batch_size": random.choice([1, 3, 256]),
        "seed": random.integers(3),
    }
    *causes, outcome = columns
    edges = [f"{each} -> {outcome}" for each in causes] or [outcome]
    return "\n".join(edges), *(f"{key}={each}" for key, each in chosen.items())


def numbers(content):
    inner = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
    return [content] if isinstance(content, float) else [each for part in inner for each in numbers(part)]


def totals(sent, name):
    """Each sum of a column that its summaries give."""
    for summary in (each["content"]["summary"] for each in sent if each["kind"] == "summary"):
        if column := summary["columns"].get(name):
            yield from (column["mean"] * (column["observed"] - hidden) for hidden in (0, column["withheld"]))
            yield float(np.dot(column["means"], column["sizes"]))


@pytest.mark.parametrize("seed", range(6))
def test_the_marker_never_leaves_and_no_two_replies_differ_by_its_person(consortium, seed):
    random, visits = np.random.default_rng(seed), (1, 1, 6)[seed % 3]
    tables = {"north": table(random, True, visits), "south": table(random, False, visits)}
    own = {"path": "table.csv", "person": "name" if visits > 1 else None}
    sites = consortium(tables, secure=seed % 2 == 1, answers=True, dataset=own).select_as_simulated(seed)
    transcript, rows = sites.record(), tables["north"]

    for _ in range(6):
        columns = random.choice([*TYPES], random.integers(1, 4), replace=False).tolist()
        with suppress(FedcmError):
            sites.launch(*study(random, columns), "check_only=true", "overwrite=true")

    outcome, asked = str(random.choice(["Y", "D"])), []
    kinds = "dataset.types={age:continuous" + ",D:{type:survival,time:days,event:cause}" * (outcome == "D") + "}"
    graph = f"C = age, ward, dose\nC -> T -> {outcome}\nC -> {outcome}"
    sites.launch(graph, kinds, *BRIEF, f"federation.batch_size={random.choice([1, 64])}", folder="trained")
    for low, high in random.permutation([(AGE, 99), (AGE + 1, 99), (0, AGE), (0, AGE - 1), (AGE, AGE), (60, 70)]):
        before, options = len(transcript["north"]), {"at": 100, "cause": "heart"} if outcome == "D" else {}
        with suppress(FedcmError):
            sites.finished().effect("T", outcome, given={"age": {"min": int(low), "max": int(high)}}, **options)
        if any(reply.tensors for _, reply in transcript["north"][before:]):
            asked.append({*rows["name"][rows["age"].between(low, high)]})

    everyone, sent = {*rows["name"]}, sites.sent("north")
    selections = [everyone, *(each for each in asked if each != {WORD})]
    selections += [everyone - each for each in selections]
    assert len(asked) > 1 and {WORD} not in [first ^ second for first, second in combinations(selections, 2)]

    assert WORD.lower().encode() not in left(sites).lower()
    readable = [json.loads(path.read_bytes()) for path in sites.folder.glob("trained/*.json")]
    for name, mark in (("dose", NUMBER), ("Y", 7 * NUMBER)):
        sums = [0.0, *totals(sent, name)]
        gaps = [abs(first - second) / visits for first, second in combinations(sums, 2)]
        assert not np.isclose([*gaps, *numbers([sent, readable])], mark, rtol=1e-7, atol=0).any()
