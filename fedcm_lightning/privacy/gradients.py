"""DP-SGD's gradient (Abadi et al., 2016): Poisson sampling, each row's gradient clipped, and Gaussian noise."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcm_lightning.gate.noise import gaussian, uniform
from fedcm_lightning.models.hazards import Hazards
from fedcm_lightning.models.heads import LOGIT_GAIN, Categorical, Head
from fedcm_lightning.models.layers import view_members
from fedcm_lightning.models.proxies import Batch, ProxyStack
from fedcm_lightning.models.rows import Rows, take
from fedcm_lightning.models.structure import bent, cosines, input_parts
from fedcm_lightning.models.variables import Features
from fedcm_lightning.privacy.plan import Plan

CHUNK = 512


class NoisyGradients:
    """For shared stacks that have a single copy. Rows are read as given: a draw would depend on the other rows."""

    def __init__(self, plan: Plan, stacks: Sequence[ProxyStack], sites: Sequence[str], seen: Rows) -> None:
        self.stacks, self.seen, self.privacy, self.sd = stacks, seen, plan.asked.privacy, plan.gradient_sd
        stated = torch.tensor([plan.agreement.sites[site].rows for site in sites], device=seen.counts.device)
        self.expected_rows = self.privacy.sample_rate * stated  # the noisy counts: the true ones are secret
        self.present = (seen.weights[:, 0] > 0).cpu()  # the host draws each sample, and so never waits for the device

    @torch.no_grad()
    def add(self) -> None:
        """Add one step's noisy mean gradient to that of each parameter. All stacks share the step's sample of rows."""
        sampled = torch.from_numpy(uniform(*self.present.shape) < self.privacy.sample_rate) & self.present
        positions = sampled.argsort(dim=-1, descending=True, stable=True)[:, : max(1, int(sampled.sum(-1).max()))]
        sampled, positions = (each.to(self.seen.counts.device) for each in (sampled, positions))
        for stack in self.stacks:
            chunks = (self._batch(stack, sampled, each) for each in positions.split(CHUNK, -1))
            sums = zip(*(clipped_sums(stack, each, self.privacy.clip) for each in chunks), strict=True)
            rows = self.expected_rows.repeat(len(stack.conditionals))
            sd = self.sd * (steepest(stack.signature.head) or 1)
            for parameter, parts in zip(stack.network.parameters(), sums, strict=True):
                if parameter.grad is not None:
                    noise = torch.from_numpy(gaussian(sd, *parameter.shape)).to(rows.device)
                    parameter.grad += ((noise + sum(parts)) / rows.view(-1, *[1] * (noise.dim() - 1))).float()

    def _batch(self, stack: ProxyStack, sampled: Tensor, positions: Tensor) -> Batch:
        """A row has weight 1 in a conditional if it was sampled and has all of its columns, and otherwise 0."""
        values = dict(zip(self.seen.columns, take(self.seen.values, positions).unbind(2), strict=True))
        codes = {name: stack.variables[name].code(each.nan_to_num()) for name, each in values.items()}
        features, chosen = Features(stack.variables, codes), take(sampled[:, None], positions)
        blank, parts = torch.zeros_like(chosen.unsqueeze(2), dtype=torch.float32), []
        for each in stack.conditionals:
            inputs = torch.cat(input_parts(features, each.inputs) or [blank], 2)
            complete = torch.stack([values[name] for name in (each.column, *each.inputs)]).isfinite().all(0)
            inputs, terms = pad(inputs, (0, 0, 0, stack.width - inputs.shape[2])), stack.network.terms
            if terms and (numbers := bent(stack.variables, each.inputs)):
                inputs = torch.cat([inputs, cosines(features, numbers, terms)], 2)
            width = stack.width + stack.curves * terms
            parts.append((pad(inputs, (0, 0, 0, width - inputs.shape[2])), codes[each.column], chosen & complete))
        return Batch(*(torch.cat(each).float() for each in zip(*parts, strict=True)))


def steepest(head: Head) -> float | None:
    """About the longest gradient that one row gives the head's outputs. A number's has no such limit."""
    if isinstance(head, Categorical | Hazards):
        return LOGIT_GAIN * (1 if head.outputs == 1 else 2)
    return None


@torch.enable_grad()
def clipped_sums(stack: ProxyStack, batch: Batch, clip: float) -> list[Tensor]:
    """The sum over rows of each parameter's gradient, once a row's is no longer than `clip`, in units of `steepest`.

    Each row gets a copy of the network to itself, so one backward pass gives all their gradients apart. Clipping only
    the rows that surprise a model would make it overconfident. So where the surprise has a limit, a row is shortened
    as if it were at that limit.
    """
    inputs, codes = (each.permute(0, 3, 2, 1) for each in (batch.dense, batch.codes))
    network = view_members(stack.network, lambda p: p.expand(-1, inputs.shape[1], *p.shape[2:])).requires_grad_()
    loss = stack.signature.head.loss(outputs := network(inputs), network.log_scale, codes).sum()
    found = torch.autograd.grad(loss, [outputs, *network.parameters()], materialize_grads=True)
    surprise, *gradients = (each.flatten(2).nan_to_num(0.0, 0.0, 0.0) for each in found)
    lengths = torch.stack([each.norm(dim=-1) for each in gradients]).norm(dim=0)
    if limit := steepest(stack.signature.head):
        lengths = lengths / surprise.norm(dim=-1).clamp(1e-12, limit)
    factors = batch.weights * clip / lengths[:, None].clamp(min=clip)
    return [(factors @ each).view_as(own) for each, own in zip(gradients, stack.network.parameters(), strict=True)]
