"""What a step would cost on a GPU, counted on the `meta` device."""

import pytest
import torch

from benchmarks.operations import Counter, count


def test_the_counter_sees_launches_and_reads_but_no_views():
    x = torch.zeros(2, 3, device="meta")
    with Counter() as counter:
        total = (x.T[0] + 1).sum()
        assert (counter.operations, counter.reads) == (2, 0)
        float(total), x.cpu(), torch.ones(3).sum().item()
    assert (counter.operations, counter.reads) == (2, 2)


@pytest.mark.parametrize("study", ["imputation", "privacy", "images"])  # the last has a table's confounded stages too
def test_a_step_takes_the_same_operations_at_100_sites_as_at_2_and_reads_nothing_back(study):
    few, many = (count(study, sites, ["images.size=8"], most_steps=1) for sites in (2, 100))
    assert few == many and "proxies" in few
    assert all(each.operations > 0 and each.reads == 0 for each in few.values())
