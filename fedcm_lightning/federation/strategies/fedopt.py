"""FedOpt (Reddi et al., 2021): the coordinator takes the sites' mean change for a gradient, and adds momentum."""

from torch import Tensor

from fedcm_lightning.federation.strategy import Strategy


class FedOpt(Strategy):
    name = "fedopt"

    def start_round(self) -> None:
        self._before = {name: each.detach().clone() for name, each in self.weights.items()}

    def aggregate(self, name: str, updates: Tensor, rows: Tensor) -> Tensor:
        mean = super().aggregate(name, updates, rows)
        if name not in self.weights:
            return mean
        before = self._before[name].unflatten(0, (len(mean), -1))[:, :1]
        velocity = self.state[name].to(mean.device) if name in self.state else 0.0
        change = mean - before
        self.state[name] = self.settings.server_momentum * velocity + change
        return mean + (self.settings.server_lr * self.state[name] - change)  # exactly the mean, where it is FedAvg
