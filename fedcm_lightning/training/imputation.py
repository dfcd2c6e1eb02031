"""Learning from cells that are missing or blurred by noise, by stochastic EM.

Each site keeps a current draw of every true value that it can't see. Between rounds it redraws them from the proxies,
given all that the row does show. That is correct when cells are missing at random, even depending on the outcome.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import NOISE_WIDTH, constant, normal_log_density, standard_normal
from fedcm_lightning.models.rows import Rows, take
from fedcm_lightning.models.variables import Features, Variables

CANDIDATES = 4
FEWEST_AT_ONCE = 256  # rows
REDRAWN_PER_ROUND = 4096
CELLS_AT_ONCE = (2**26, 2**18)  # on an accelerator, and in a CPU's cache


class Imputation:
    """One step of iterated sampling-importance-resampling per row, which leaves the posterior unchanged."""

    def __init__(
        self,
        seen: Rows,
        hidden: Sequence[str],
        noise: Mapping[str, float],
        variables: Variables,
        gapped: Iterable[str],
        device: torch.device,
    ) -> None:
        """`seen` is NaN where missing, which only the `gapped` columns are. `noise` has the encoded variances."""
        self.seen, self.hidden, self.noise, self.variables = seen.to(device), frozenset(hidden), noise, variables
        self.gapped = frozenset(gapped)
        gaps = torch.stack([seen[name][:, 0].isnan() for name in hidden]).any(0) | bool(noise)
        most = max(1, int(gaps.sum(-1).max()))
        self.positions = gaps.argsort(dim=-1, descending=True, stable=True)[:, :most].to(device)

    @torch.no_grad()
    def redraw(self, rows: Rows, chain: Sequence[Generator], round_: int | None = None) -> None:
        """Change the incomplete rows in place: all, or a round's share. `chain` holds the proxies in causal order."""
        chain = [each for each in chain if not self.hidden.isdisjoint((each.column, *each.inputs))]
        positions = self.positions
        if round_ is not None:
            shares = positions.split(max(REDRAWN_PER_ROUND, math.ceil(positions.shape[1] / 3)), -1)
            positions = shares[round_ % len(shares)]
        at_once = CELLS_AT_ONCE[rows.values.device.type == "cpu"] // (rows.values[..., 0].numel() * CANDIDATES)
        for part in positions.split(max(FEWEST_AT_ONCE, at_once), -1):
            values = take(rows.values, part)
            self._step(rows.columns, values, take(self.seen.values, part), chain)
            rows.values.scatter_(-1, part[:, None, None].expand_as(values), values)

    def _step(self, columns: Sequence[str], values: Tensor, seen: Tensor, chain: Sequence[Generator]) -> None:
        size, device = values.shape[-1], values.device
        needed = {name for each in chain for name in (each.column, *each.inputs)}
        # Candidates lie side by side along the rows. The first is the current draw.
        tried = {name: values[:, :, columns.index(name)].repeat(1, 1, CANDIDATES) for name in needed}
        features = Features(self.variables, {name: self.variables[name].code(value) for name, value in tried.items()})
        is_new = torch.arange(CANDIDATES * size, device=device) >= size
        # Redrawing many cells at once is rarely accepted, and one at a time is slow: each row tries its own share.
        share = (2 / len(self.hidden)) ** torch.rand(size, device=device)
        log_weight = torch.zeros((), device=device)
        for generator in chain:
            name, head = generator.column, generator.variable.head
            params, log_scale = generator.params(features), generator.log_scale
            if name not in self.hidden:
                fit = head.log_prob(params, log_scale, features.codes[name])
                if name in self.gapped:  # it holds no value where it is missing, since nothing reads it
                    fit = fit.masked_fill(seen[:, :, columns.index(name)].isnan().repeat(1, 1, CANDIDATES), 0)
                log_weight = log_weight + fit
                continue
            shown = seen[:, :, columns.index(name)].repeat(1, 1, CANDIDATES)
            chosen = (torch.rand(size, device=device) < share).repeat(CANDIDATES)
            missing, noise = chosen & shown.isnan(), torch.rand(NOISE_WIDTH, CANDIDATES * size, device=device)
            value = torch.where(
                missing & is_new, generator.variable.value(head.draw(params, log_scale, noise)), tried[name]
            )
            if name in self.noise:
                blurred, shown = chosen & ~shown.isnan(), shown.nan_to_num()
                mean, log_sd = self._unblurred(name, params[:, :, 0], log_scale[:, :, 0], shown)
                value = torch.where(blurred & is_new, mean + log_sd.exp() * standard_normal(noise[0]), value)
                evidence = normal_log_density(shown, value, constant((0.5 * math.log(self.noise[name]),), device))
                log_weight = log_weight + blurred * (evidence - normal_log_density(value, mean, log_sd))
            tried[name], features.codes[name] = value, generator.variable.code(value)
            log_weight = log_weight + ~missing * head.log_prob(params, log_scale, features.codes[name])
        gumbel = -(-torch.rand(CANDIDATES * size, device=device).clamp(min=1e-10).log()).log()
        best = (log_weight + gumbel).unflatten(-1, (CANDIDATES, size)).max(2, keepdim=True).indices
        for name in self.hidden:
            values[:, :, columns.index(name)] = tried[name].unflatten(-1, (CANDIDATES, size)).gather(2, best)[:, :, 0]

    def _unblurred(self, name: str, mean: Tensor, log_scale: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """A normal proposal for the true value, given its parents and its noisy reading."""
        prior = torch.exp(-2 * log_scale)
        precision = prior + 1 / self.noise[name]
        return (prior * mean + shown / self.noise[name]) / precision, -0.5 * precision.log()
