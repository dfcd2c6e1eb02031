import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcm_lightning.errors import DataError, QueryError
from fedcm_lightning.tables import Discrete, Numeric, Schema, TableSettings, agree, prepare_sites, summarise

SMOKER = Discrete("smoker", "binary", (0, 1), (0.0, 1.0))
WARD = Discrete("ward", "categorical", ("ICU", "Surgery", "X-ray"), None)
DOSE = Discrete("dose", "categorical", (0.1, 0.3), (0.1, 0.3))
VISITS = Numeric("visits", "count", 4.0, 2.0, 0.0, None, integer=True, zero_spike=False)
PAY = Numeric("pay", "continuous", 5300.764, 6624.036, 0.0, None, integer=False, zero_spike=True)


def through_json(schema):
    return Schema.from_dict(json.loads(json.dumps(schema.to_dict(), allow_nan=False)))


def fitted(frame):
    (table,) = prepare_sites(frame, TableSettings()).values()
    return table, through_json(agree({"a": summarise(table)}, list(frame)))


@pytest.mark.parametrize("value", [1, 1.0, "1", "1.0", True, np.True_, np.int8(1), "true"])
def test_spellings_of_a_level_match(value):
    assert SMOKER.encode_value(value) == 1.0


def test_a_fraction_matches_after_float32():
    assert DOSE.encode_value(np.float32(0.3)) == 1.0


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (SMOKER, 2, "levels are 0, 1"),
        (SMOKER, None, "levels are 0, 1"),
        (DOSE, 0.2, "levels are 0.1, 0.3"),
        (WARD, "Surgry", 'closest: "Surgery".*"ICU", "Surgery", "X-ray"'),
        (VISITS, "many", "takes a number"),
        (VISITS, float("nan"), "takes a number"),
        (VISITS, -1, "at least 0"),
        (VISITS, 1.5, "can't be 1.5"),
    ],
)
def test_impossible_query_values_are_refused(column, value, message):
    with pytest.raises(QueryError, match=message):
        column.encode_value(value)


def test_an_unknown_level_is_not_encoded_as_missing():
    with pytest.raises(DataError, match='no level "Maternity"'):
        WARD.encode(pd.Series(["ICU", "Maternity"]))


def test_the_encoded_zero_decodes_to_exactly_zero():
    assert PAY.decode(np.array([PAY.encode_value(0), -5], dtype=np.float32)).tolist() == [0.0, 0.0]
    assert PAY.decode(PAY.encode(pd.Series([0.5])))[0] == pytest.approx(0.5, abs=1e-3)


def test_a_column_that_the_table_lacks_is_nan():
    encoded = Schema([SMOKER, VISITS]).encode(pd.DataFrame({"visits": [8, None]}))
    assert encoded.dtype == np.float32
    np.testing.assert_array_equal(encoded, [[np.nan, 2], [np.nan, np.nan]])


def test_decoding_restores_labels_and_dtypes():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "flag": rng.random(300) < 0.5,
            "code": rng.integers(1, 3, 300),
            "ward": rng.choice(["ICU", "NA", "Côte"], 300),
            "pain": pd.Categorical(rng.choice(["mild", "bad", "worst"], 300), ["mild", "bad", "worst"], ordered=True),
            "age": rng.integers(30, 90, 300),
            "stamp": 1.7e9 + rng.normal(size=300),
            "same": 2.5,
        }
    )
    table, schema = fitted(frame)
    pd.testing.assert_frame_equal(schema.decode(schema.encode(table)), frame, rtol=0, atol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.none() | st.integers(-50, 5000), min_size=1, max_size=40)
    | st.lists(st.none() | st.floats(-1e3, 1e3), min_size=1, max_size=40)
    | st.lists(st.none() | st.booleans(), min_size=1, max_size=40)
)
def test_any_column_survives_the_round_trip(values):
    frame = pd.DataFrame({"x": [*values, next((each for each in values if each is not None), 1)]})
    table, schema = fitted(frame)
    decoded = schema.decode(schema.encode(table))["x"].to_numpy(float, na_value=np.nan)
    np.testing.assert_allclose(decoded, frame["x"].to_numpy(float, na_value=np.nan), atol=1e-3)
