"""The federated stages of a simulation: tuning the proxies, then fitting them."""

from collections.abc import Mapping

import pandas as pd
from torch import Tensor

from fedcm_lightning.federation.aggregate import average, site_rows
from fedcm_lightning.federation.callback import FedAvg
from fedcm_lightning.federation.local import LocalTraining
from fedcm_lightning.federation.study import Study
from fedcm_lightning.federation.tuning import choose_strength
from fedcm_lightning.models.proxies import Bank
from fedcm_lightning.privacy.counts import noisy_counts, pool
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.privacy.training import PrivateTraining
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.stages import Stages, find_device


def train_proxies(
    study: Study, tables: Mapping[str, pd.DataFrame], settings: Settings, stages: Stages
) -> LocalTraining:
    device = find_device(settings.trainer)
    if settings.privacy.epsilon is None:
        local = LocalTraining(study, tables, settings, device)
    else:
        plan = Plan.of(study, settings)
        pooled_counts = pool(plan, {site: noisy_counts(plan, table) for site, table in tables.items()})
        local = PrivateTraining(plan, tables, device, pooled_counts)
    weights = {bank: site_rows(study, bank).to(device) for bank in local.proxies.shared_banks}
    fedavg = FedAvg(weights, settings.federation.site_fraction, settings.seed)
    chosen: dict[Bank, Tensor] = {}
    if local.tunes:
        local.start_tuning()
        stages.run("tuning", local.proxies, local.batches, [fedavg], local.settle_draws)
        for bank, losses in local.held_out_losses().items():
            pooled = average(losses, weights[bank]) if bank in weights else losses
            chosen[bank] = choose_strength(pooled, bank.rows.view(-1, bank.sites))
    local.start_fitting(chosen)
    stopping = settings.stopping if local.loss_measures_fit else None
    stages.run("proxies", local.proxies, local.batches, [fedavg], local.settle_draws, stopping)
    return local
