"""The federated deep causal model, as a `LightningModule`."""

from collections.abc import Collection, Mapping
from copy import copy
from inspect import signature
from typing import Any, Self

import pandas as pd
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from fedcm_lightning.api import snapshots
from fedcm_lightning.api.data import SitesDataModule
from fedcm_lightning.api.own_trainer import hardware_of
from fedcm_lightning.api.preparing import Prepared
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.diagnostics.fit import diagnose
from fedcm_lightning.diagnostics.subsample import examined
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.callback import FederatedLoop
from fedcm_lightning.federation.decisions import Ended
from fedcm_lightning.findings import Finding
from fedcm_lightning.run.run import Run
from fedcm_lightning.study import Study
from fedcm_lightning.tables.cleaning import reading_notes
from fedcm_lightning.training.callbacks import History, log_records
from fedcm_lightning.training.module import StageModule
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Trained

MOST_CHECKED_ALONE = 16  # sites of a private study


class FederatedDCM(StageModule):
    """Composes the generator/critic pairs of a study. `pair` is the one in training, and `stage.name` says which.

    Under your own `Trainer`, an epoch is a round of the proxies. The stages before that run as the fit begins, and
    those after it as it ends, through this same class.

    Args:
        data: The sites. `load_from_checkpoint` needs none.
        allow: The classes of your own that a checkpoint may import, as for `load`.
    """

    def __init__(self, data: SitesDataModule | None = None, allow: Collection[str] = ()) -> None:
        super().__init__()
        self.data, self._allow = data, allow
        self._run: Run | None = None
        self._stages: Stages | None = None  # while a study is in training
        self._hardware: Hardware | None = None  # of the user's own trainer, while that fits
        if data is not None:
            self.pair = data.prepared.sites.proxies.proxies

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> Self:
        """As Lightning's. A subclass needs no `data` for it either."""
        no_data = {"data": None} if "data" in signature(cls.__init__).parameters else {}
        return super().load_from_checkpoint(checkpoint_path, *arguments, **no_data | options)

    @property
    def study(self) -> Study:
        return self._prepared.study

    def to_run(self) -> Run:
        """The run, which answers questions and can be saved. Amid training, it has the proxies as they stand."""
        if self._run is not None:
            return self._run
        if self._stages is None:
            raise ConfigError("The model isn't trained yet. Fit it with a Trainer, or load a checkpoint.")
        return snapshots.as_run(self._snapshot(), f'The stage "{self.stage.name}"', self._prepared.settings.classes)

    def sample(
        self, n: int = 1000, do: Mapping[str, Any] | None = None, site: str | None = None, seed: int | None = None
    ) -> pd.DataFrame:
        """As `Run.sample`, on the module's device."""
        return self.to_run().to(self.device).sample(n, do, site, seed)

    def fit_all(self, stages: Stages) -> Run:
        """Train each stage under a trainer of its own, as `fit` does."""
        assert self.data is not None
        stages.module, stages.data, prepared = self, self.data, self.data.prepared
        if stages.ranks.size > 1 or stages.hardware != prepared.settings.trainer:
            prepared = prepared.afresh(prepared.settings.model_copy(update={"trainer": stages.hardware}), stages.ranks)
        self._open(prepared, stages, prepared.earlier)
        self.study.run(stages)
        return self._close()

    # Under the user's own trainer

    def configure_callbacks(self) -> list[Callback]:
        """Lightning would refuse to clip or accumulate, which the pairs do by themselves, for each site apart."""
        if self._stages is None or self._hardware is not None:
            trainer, self._hardware = self.trainer, hardware_of(self.trainer)
            trainer.gradient_clip_val, trainer.accumulate_grad_batches = None, 1
        return []

    @one_thread()
    def setup(self, stage: str) -> None:
        if (hardware := self._hardware) is None:
            return
        trainer, data = self.trainer, getattr(self.trainer, "datamodule", None) or self.data
        trainer.gradient_clip_val, trainer.accumulate_grad_batches = (
            hardware.gradient_clip_val,
            hardware.accumulate_grad_batches or 1,
        )
        if stage != "fit" or not isinstance(data, SitesDataModule):
            raise ConfigError("A FederatedDCM is fitted on a SitesDataModule, and then answers through to_run().")
        settings = Settings.of(data.prepared.config | {"trainer": hardware.model_dump()})
        if settings.private and trainer.ckpt_path:
            raise ConfigError("A private run can't go on training, since its budget is spent.")
        stages = Stages(hardware, settings.seed, trainer.loggers, ranks=self.ranks)
        earlier = None if trainer.ckpt_path else self._run._trained if self._run else data.prepared.earlier
        self._open(data.prepared.afresh(settings, self.ranks), stages, earlier)
        callbacks = [each for each in trainer.callbacks if not isinstance(each, History)]  # type: ignore[attr-defined]
        (loop,) = (each for each in callbacks if isinstance(each, FederatedLoop))
        stages.module, self.study.loop = self._twin(), copy(loop)
        self.study.start(stages)
        history = stages.begin(self.study.federation.stage("proxies"), self)
        history.stays_finished, self.pair.trainer = False, trainer
        trainer.callbacks = [loop, history, *(each for each in callbacks if each is not loop)]  # type: ignore[attr-defined]
        # `DistributedDataParallel` would hand every process the first one's sites, and wants one parameter to share.
        self._ddp_params_and_buffers_to_ignore = [
            name for name, _ in (*self.named_parameters(), *self.named_buffers()) if name != "anchor"
        ]
        if self.ranks.size > 1:
            self.anchor = nn.Parameter(torch.zeros(1))

    def on_train_end(self) -> None:
        self._finish()

    def on_fit_end(self) -> None:
        """A checkpoint that has all its rounds starts no training, and so ends none."""
        self._finish()

    @one_thread()
    def _finish(self) -> None:
        if self._hardware is None or (stages := self._stages) is None:
            return
        self.pair.to(self._prepared.sites.proxies.device)
        self.study.federation.announce(
            Ended(stage="proxies", rounds=stages.end(self), plateau=self.pair.schedule.plateau)
        )
        self.study.finish(stages)
        self._close()

    def _twin(self) -> "FederatedDCM":
        """For the other stages. A module can't be in two trainers at once."""
        twin = object.__new__(type(self))
        vars(twin).update(
            vars(self) | {"_modules": dict(self._modules), "_parameters": dict(self._parameters), "_hardware": None}
        )
        return twin

    # Either way

    def _open(self, prepared: Prepared, stages: Stages, earlier: Trained | None) -> None:
        self._prepared, self._stages, self._run = prepared, stages, None
        if earlier:
            prepared.start_from(earlier)
            log_records(earlier.history, stages.loggers, stages.history)

    def _close(self) -> Run:
        federation = self.study.federation
        assert isinstance(federation, Batched)
        trained, notes = federation.local.trained, self._notes()
        # No budget covers the checks, so each site of a private study runs them for itself.
        for site in examined(Batched.of(trained)).sites[:MOST_CHECKED_ALONE] if trained.settings.private else ():
            notes += diagnose(Batched.of(trained.site(site)))
        self._run = Run(trained, self._config(), [*dict.fromkeys(notes)])
        self._stages = self._hardware = None
        for each in (each for each in self.trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)):
            # What it saved after the last round lacks the steps that followed.
            latest = (
                each.best_model_path
                if each.monitor is None and each._last_global_step_saved == self.trainer.global_step
                else ""
            )
            for path in filter(None, (each.last_model_path, latest)):
                self.trainer.save_checkpoint(path, each.save_weights_only)
        return self._run

    def _notes(self) -> list[Finding]:
        return [*reading_notes(self._prepared.source.tables), *self.study.notes, *self._prepared.sites.notes]

    def _config(self) -> Config:
        return self._prepared.config | self._prepared.sites.settings.model_dump(include={"federation", "intervals"})

    def _snapshot(self) -> dict[str, Any]:
        if self._run is not None:
            return snapshots.of_run(self._run)
        assert self._stages is not None
        return snapshots.of_stage(self.stage.name, self._prepared.sites, self._stages, self._config(), self._notes())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[snapshots.KEY] = self._snapshot()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._stages is not None:
            super().on_load_checkpoint(checkpoint)
            if self._hardware is not None:
                snapshots.require_same_study(checkpoint.get(snapshots.KEY), self._prepared.sites.agreement)
            return
        self._run = snapshots.as_run(checkpoint.get(snapshots.KEY), "The checkpoint", self._allow)
        # The weights are the run's, and Lightning warns of a module that has none.
        self.anchor = nn.Parameter(torch.zeros(1))
        own = {
            name: each for name, each in checkpoint["state_dict"].items() if not name.startswith(("pair.", "anchor"))
        }
        checkpoint["state_dict"] = self.state_dict() | own
