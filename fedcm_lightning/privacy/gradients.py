"""DP-SGD's gradient (Abadi et al., 2016): Poisson sampling, each row's gradient clipped, and Gaussian noise."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.models.layers import spread
from fedcm_lightning.models.proxies import Bank, Batch
from fedcm_lightning.models.rows import Rows, take
from fedcm_lightning.models.structure import input_parts
from fedcm_lightning.models.variables import Features
from fedcm_lightning.privacy.noise import gaussian, uniform
from fedcm_lightning.privacy.plan import Plan

CHUNK = 512


class NoisyGradients:
    """For shared banks that have a single replica. Rows are read as given: a draw would depend on the other rows."""

    def __init__(self, plan: Plan, banks: Sequence[Bank], sites: Sequence[str], seen: Rows) -> None:
        self.banks, self.seen, self.privacy, self.sd = banks, seen, plan.asked.privacy, plan.gradient_sd
        stated = torch.tensor([plan.study.sites[site].rows for site in sites], device=seen.counts.device)
        self.expected_rows = self.privacy.sample_rate * stated  # the noisy counts: the true ones are secret

    @torch.no_grad()
    def add(self) -> None:
        """Add one step's noisy mean gradient to that of each parameter. All banks share the step's sample of rows."""
        seen = self.seen
        drawn = torch.from_numpy(uniform(len(seen.counts), len(seen)) < self.privacy.sample_rate)
        sampled = drawn.to(seen.counts.device) & (seen.weights[:, 0] > 0)
        positions = sampled.argsort(dim=-1, descending=True, stable=True)[:, : max(1, int(sampled.sum(-1).max()))]
        for bank in self.banks:
            chunks = (self._batch(bank, sampled, each) for each in positions.split(CHUNK, -1))
            sums = zip(*(clipped_sums(bank, each, self.privacy.clip) for each in chunks), strict=True)
            rows = self.expected_rows.repeat(len(bank.conditionals)).view(-1, 1, 1, 1)
            for parameter, parts in zip(bank.network.parameters(), sums, strict=True):
                if parameter.grad is not None:
                    noise = torch.from_numpy(gaussian(self.sd, *parameter.shape)).to(rows.device)
                    parameter.grad += ((noise + sum(parts)) / rows).float()

    def _batch(self, bank: Bank, sampled: Tensor, positions: Tensor) -> Batch:
        """A row has weight 1 in a conditional if it was sampled and has all of its columns, and otherwise 0."""
        values = dict(zip(self.seen.columns, take(self.seen.values, positions).unbind(2), strict=True))
        codes = {name: bank.variables[name].code(each.nan_to_num()) for name, each in values.items()}
        features, chosen = Features(bank.variables, codes), take(sampled[:, None], positions)
        blank, parts = torch.zeros_like(chosen.unsqueeze(2), dtype=torch.float32), []
        for each in bank.conditionals:
            inputs = torch.cat(input_parts(features, each.inputs) or [blank], 2)
            complete = torch.stack([values[name] for name in (each.column, *each.inputs)]).isfinite().all(0)
            parts.append((pad(inputs, (0, 0, 0, bank.width - inputs.shape[2])), codes[each.column], chosen & complete))
        return Batch(*(torch.cat(each).float() for each in zip(*parts, strict=True)))


@torch.enable_grad()
def clipped_sums(bank: Bank, batch: Batch, clip: float) -> list[Tensor]:
    """The sum over rows of each parameter's gradient, once a row's gradient in a conditional is no longer than `clip`.

    Each row gets a replica of the network to itself, so one backward pass gives all their gradients apart.
    """
    inputs, codes = (each.permute(0, 3, 2, 1) for each in (batch.inputs, batch.codes))
    network = spread(bank.network, -1, inputs.shape[1]).requires_grad_()
    loss = bank.kind.head.loss(network(inputs), network.log_scale, codes).sum()
    found = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    gradients = [each.nan_to_num(0.0, 0.0, 0.0) for each in found]
    lengths = torch.stack([each.square().sum((2, 3)) for each in gradients]).sum(0).sqrt()
    factors = batch.weights[:, 0] * clip / lengths.clamp(min=clip)
    return [(each * factors[..., None, None]).sum(1, keepdim=True) for each in gradients]
