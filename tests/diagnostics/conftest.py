import warnings

import pytest

import fedcm_lightning as fedcm


@pytest.fixture(scope="session")
def fit():
    def fit(data, graph, *overrides):
        settings = ["objective=likelihood", "intervals.replicas=0", "trainer.progress_bar=false"]
        with warnings.catch_warnings(action="ignore", category=fedcm.FedcmWarning):
            return fedcm.fit(data, graph, seed=0, overrides=[*settings, "federation.tuning_rounds=0", *overrides])

    return fit
