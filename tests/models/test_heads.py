import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedcm_lightning.models.heads import Categorical, Mixture
from fedcm_lightning.models.mechanisms.default import Default
from fedcm_lightning.models.variables import NumericVariable
from fedcm_lightning.tables import Numeric

seeded = settings(derandomize=True, deadline=None, max_examples=15)
LOG_SCALE = torch.tensor([[-0.5]])


def random_params(head, seed):
    return 0.4 * torch.randn(head.outputs, 1, generator=torch.Generator().manual_seed(seed))


def noise(rows):
    return torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(rows).T


@seeded
@given(st.integers(2, 9), st.booleans(), st.integers(0, 999))
def test_categorical_draws_follow_its_likelihood(levels, ordered, seed):
    head = Categorical(levels, ordered and levels > 2)
    params = random_params(head, seed)
    probabilities = head.log_prob(params, LOG_SCALE, torch.eye(levels)).exp()
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert head.draw(params, LOG_SCALE, noise(4096)).mean(-1) == pytest.approx(probabilities, abs=1e-3)


@seeded
@given(st.integers(1, 4), st.integers(0, 999))
def test_mixture_draws_follow_its_density_and_centre_on_the_lead(components, seed):
    head = Mixture(components)
    params = random_params(head, seed)
    grid = torch.linspace(-25, 25, 50_001)
    mass = head.log_prob(params, LOG_SCALE, grid[None]).exp().numpy() * 0.001
    drawn = head.draw(params, LOG_SCALE, noise(8192))[0].numpy()
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert mass @ grid.numpy() == pytest.approx(float(params[0]), abs=2e-3)
    assert stats.kstest(drawn, lambda x: np.interp(x, grid, mass.cumsum())).statistic < 0.005


@seeded
@given(st.booleans(), st.sampled_from([None, 9.0]), st.integers(0, 999))
def test_draws_have_the_stated_mean_and_samples_are_possible(spike, high, seed):
    column = Numeric("x", "continuous", 3.0, 2.5, low=0.0, high=high, integer=False, zero_spike=spike)
    variable = NumericVariable(column, Default((4,)), components=3)
    params = random_params(variable.head, seed)
    code = variable.head.draw(params, LOG_SCALE, noise(8192))
    assert float(variable.mean(params)) == pytest.approx(float(variable.value(code).mean()), abs=0.005)
    drawn = column.decode(variable.possible_value(code).numpy())
    assert drawn.between(0, high or np.inf).all()
    zeros = 1 - float(variable.head.off_spike(params)) if spike else 0
    assert (drawn == 0).mean() == pytest.approx(zeros, abs=0.002)


def test_a_value_survives_its_code():
    column = Numeric("x", "continuous", 3.0, 2.5, low=0.0, high=9.0, integer=False, zero_spike=True)
    variable, values = NumericVariable(column, Default((4,)), 3), (torch.tensor([0.0, 0.01, 1.0, 5.0, 8.99]) - 3) / 2.5
    assert variable.value(variable.code(values)) == pytest.approx(values, abs=1e-5)
