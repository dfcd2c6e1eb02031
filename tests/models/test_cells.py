import pytest
import torch

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.cells import Cells
from fedcm_lightning.models.critic import TableCritic
from fedcm_lightning.models.dcm import Component, ancestral
from fedcm_lightning.models.mechanisms.default import Default
from fedcm_lightning.models.rows import Rows, tally
from fedcm_lightning.models.variables import DiscreteVariable, Features
from fedcm_lightning.tables import Discrete

LEVELS = {"P": 3, "A": 2, "B": 4}
VARIABLES = {
    name: DiscreteVariable(Discrete(name, "categorical", tuple(range(size)), None), Default((4,)), (1 / size,) * size)
    for name, size in LEVELS.items()
}


@torch.no_grad()
def test_the_cells_probabilities_are_the_frequencies_of_samples():
    draws = 60_000
    with seeded(0):
        component = Component.confounded(ADMG.parse("P -> A -> B; A <-> B"), ["A", "B"], VARIABLES, classes=3)
        for parameter in component.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        parent = VARIABLES["P"].code((torch.arange(draws) % 3).float()[None, None])
        codes = ancestral([component], component.columns, Features(component.variables, {"P": parent}), draws).codes
    values = torch.stack([VARIABLES[name].value(code) for name, code in codes.items()], 2)
    cells = Cells(component.generators, ["P"], VARIABLES)
    counted = cells.counted(Rows(tuple(codes), values, torch.ones(1, 1, draws), torch.tensor([draws])))
    assert component.cell_log_prob(cells).exp() == pytest.approx(3 * counted.shares, abs=0.012)


def test_a_trained_table_critic_scores_the_cells_that_lack_mass_higher_and_goes_flat_on_a_match():
    real = torch.tensor([[0.1, 0.3], [0.3, 0.3]])[None, None]  # (outcomes, conditions)
    generated = torch.full_like(real, 0.5).requires_grad_()
    critic = TableCritic(4)
    optimizer = torch.optim.SGD(critic.parameters(), 0.001)
    for _ in range(100):
        optimizer.zero_grad()
        critic.adversarial_loss(real, generated)["critic"].sum().backward()
        optimizer.step()
    (slope,) = torch.autograd.grad(critic.adversarial_loss(real, generated)["generator"].sum(), generated)
    too_few, matched = (slope[0, 0, 1] - slope[0, 0, 0]).tolist()
    assert too_few < -0.05 and matched == pytest.approx(0, abs=1e-4)


def test_a_million_small_weights_add_up():
    weights = torch.full((1, 1, 10**6), 0.1)
    assert float(tally(torch.zeros(1, 1, 10**6, dtype=torch.long), weights, 1)) == pytest.approx(10**5, rel=1e-6)
