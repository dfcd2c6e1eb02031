"""FedProx (Li et al., 2020): a proximal term holds each site near the weights that the round began with."""

import torch

from fedcm_lightning.federation.strategy import Strategy


class FedProx(Strategy):
    name = "fedprox"

    def start_round(self) -> None:
        self._anchors = [(each, each.detach().clone()) for each in self.weights.values()]

    @torch.no_grad()
    def regularise(self) -> None:
        for weight, anchor in self._anchors:
            if weight.grad is not None:
                weight.grad.add_(weight - anchor, alpha=self.settings.proximal)
