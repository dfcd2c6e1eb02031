from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcm_lightning.errors import GraphError
from fedcm_lightning.models.latents import Factor, class_count, marginalise

scopes = st.lists(
    st.sets(st.integers(0, 4), min_size=1, max_size=3).map(lambda s: tuple(sorted(s))), min_size=1, max_size=5
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(scopes)
def test_elimination_equals_the_sum_over_all_classes(scopes):
    random, classes = torch.Generator().manual_seed(0), 3
    factors = [Factor(scope, torch.randn(2, 1, classes ** len(scope), 4, generator=random)) for scope in scopes]
    latents = sorted({latent for scope in scopes for latent in scope})
    total = 0
    for assignment in product(range(classes), repeat=len(latents)):
        chosen = dict(zip(latents, assignment, strict=True))
        cells = [int("".join(str(chosen[latent]) for latent in scope), classes) for scope in scopes]
        total = total + sum(factor.table[:, :, cell] for factor, cell in zip(factors, cells, strict=True)).exp()
    torch.testing.assert_close(marginalise(factors, classes), total.log())


def test_a_long_chain_is_cheap_and_a_tangle_is_refused():
    assert class_count([(i, i + 1) for i in range(50)], 16, ["A"]) == 8
    with pytest.raises(GraphError, match="entangles 11 hidden confounders"):
        class_count([tuple(range(11))], 16, ["A"])
