from itertools import product

import numpy as np
import pytest

from fedcm_lightning.data.synthetic import DiscreteSCM, LinearSCM, front_door_example
from fedcm_lightning.errors import ConfigError, GraphError, QueryError
from fedcm_lightning.graph import ADMG

NAPKIN = ADMG.parse("W -> Z -> X -> Y; W <-> X; W <-> Y")


@pytest.mark.parametrize("do", [None, {"X": 2}, {"W": 0, "Z": 1}])
def test_the_joint_equals_plain_enumeration_and_the_samples_follow_it(do):
    model = DiscreteSCM.random(NAPKIN, {"X": 3}, seed=1)
    tables, expected = model.tables, np.zeros((2, 2, 3, 2))
    for u, v, (w, z, x, y) in product(range(3), range(3), np.ndindex(expected.shape)):
        chances = {
            "W": tables["W"][u, v, w],
            "Z": tables["Z"][w, z],
            "X": tables["X"][z, u, x],
            "Y": tables["Y"][x, v, y],
        }
        chances |= {node: {"W": w, "Z": z, "X": x}[node] == value for node, value in (do or {}).items()}
        expected[w, z, x, y] += model.priors["W", "X"][u] * model.priors["W", "Y"][v] * np.prod([*chances.values()])
    np.testing.assert_allclose(model.joint(do), expected, atol=1e-14)
    counts = np.zeros_like(expected)
    np.add.at(counts, tuple(model.sample(100_000, seed=0, do=do).to_numpy().T), 1)
    assert np.abs(counts / 100_000 - expected).sum() / 2 < 0.01


def test_the_example_is_confounded_overlaps_and_obeys_the_front_door_formula():
    model = front_door_example()
    joint = model.joint()
    x_given_z = joint.sum(2) / joint.sum((1, 2))[:, None]
    means = x_given_z @ (joint.sum((1, 2)) @ (joint[..., 1] / joint.sum(2)))
    naive = joint[..., 1].sum(1) / joint.sum((1, 2))
    assert model.effect("Z", "Y") == pytest.approx(means[1] - means[0])
    assert model.association("Z", "Y") == pytest.approx(naive[1] - naive[0])
    assert 0.2 < model.effect("Z", "Y") < 0.3
    assert model.effect("Z", "Y") - model.association("Z", "Y") > 0.25
    assert x_given_z.shape == (2, 20)
    assert x_given_z.min() > 0.01


def test_the_ends_of_a_bidirected_chain_are_independent():
    pair = DiscreteSCM.random(ADMG.parse("A <-> B <-> C")).marginal(["A", "C"])
    np.testing.assert_allclose(pair, np.outer(pair.sum(1), pair.sum(0)))


@pytest.mark.parametrize("kind", [DiscreteSCM, LinearSCM])
def test_seeds_decide_the_model_and_the_rows(kind):
    rows = [kind.random(NAPKIN, seed=model).sample(50, seed) for model, seed in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert [rows[0].equals(other) for other in rows[1:]] == [True, False, False]


def test_the_linear_effect_is_the_sum_over_paths_and_matches_experiments():
    model = LinearSCM.random(ADMG.parse("C -> T -> M -> Y; T -> Y; C -> Y; T <-> Y"), seed=0, binary=["T"])
    paths = model.weights["T", "Y"] + model.weights["T", "M"] * model.weights["M", "Y"]
    before, after = (model.sample(100_000, seed=value, do={"T": value})["Y"].mean() for value in (0, 1))
    assert model.effect("T", "Y") == pytest.approx(paths) == pytest.approx(model.effect("T", "Y", (1, 3)) / 2)
    assert after - before == pytest.approx(paths, abs=0.04)
    assert model.effect("Y", "T") == 0
    assert set(model.sample(100)["T"]) == {0, 1}
    with pytest.raises(QueryError, match='threshold of "T"'):
        model.effect("C", "Y")


def test_a_linear_latent_gives_the_closed_form_covariance():
    model = LinearSCM(ADMG.parse("A <-> B"), {}, {("A", "B"): (2.0, -1.0)})
    np.testing.assert_allclose(model.sample(100_000).cov(), [[5, -2], [-2, 2]], atol=0.08)


def test_mistakes():
    pair = ADMG.parse("A -> B")
    with pytest.raises(QueryError, match='"X" has no level 2'):
        DiscreteSCM.random(NAPKIN).sample(1, do={"X": 2})
    with pytest.raises(GraphError, match='no variable "Q"'):
        DiscreteSCM.random(NAPKIN, {"Q": 3})
    with pytest.raises(ConfigError, match=r"table of B needs the shape \(2, 2\)"):
        DiscreteSCM(pair, {"A": np.array([0.5, 0.5]), "B": np.array([0.5, 0.5])}, {})
    with pytest.raises(ConfigError, match="cells"):
        DiscreteSCM.random(pair, {"A": 10**5, "B": 10**5})
    with pytest.raises(ConfigError, match="group of columns"):
        LinearSCM.random(ADMG.parse("g = a, b"))
