import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

from fedcm_lightning.diagnostics.metrics import TotalVariation, Wasserstein

numbers = st.lists(st.integers(-40, 40).map(lambda n: n / 4), min_size=1, max_size=20)
levels = st.lists(st.integers(0, 4), min_size=1, max_size=20)


def padded(values):
    return torch.tensor([np.nan, *values, np.nan], dtype=torch.float32)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(numbers, numbers)
def test_wasserstein_agrees_with_scipy(real, generated):
    distance = Wasserstein()(padded(real), padded(generated))
    assert distance.item() == pytest.approx(wasserstein_distance(real, generated), abs=1e-4)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(levels, levels)
def test_total_variation_is_the_largest_gap_of_any_event(real, generated):
    events = [[level for level in range(5) if mask >> level & 1] for mask in range(32)]
    largest = max(np.isin(real, event).mean() - np.isin(generated, event).mean() for event in events)
    assert TotalVariation(5)(padded(real), padded(generated)).item() == pytest.approx(largest, abs=1e-6)


@pytest.mark.parametrize("metric", [Wasserstein(), TotalVariation(2)])
def test_batches_accumulate_and_sites_stay_apart(metric):
    metric.update(torch.tensor([[0.0, 0], [1, 1]]), torch.tensor([[1.0], [1]]))
    metric.update(torch.tensor([[0.0, 1], [1, np.nan]]), torch.tensor([[1.0], [0]]))
    assert metric.compute().tolist() == pytest.approx([0.75, 0.5])
