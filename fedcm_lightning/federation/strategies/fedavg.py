"""FedAvg (McMahan et al., 2017): the mean of the sites' updates, weighted by their rows."""

from fedcm_lightning.federation.strategy import Strategy


class FedAvg(Strategy):
    name = "fedavg"
