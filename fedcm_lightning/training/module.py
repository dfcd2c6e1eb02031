"""The module that Lightning's trainer fits: one stage's pair at a time, with a round for each epoch."""

from collections.abc import Iterator
from typing import Any

from lightning import LightningModule
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.critic import Critic, Game, critic_loss
from fedcm_lightning.models.pair import Losses, Pair, Round
from fedcm_lightning.training.callbacks import History
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stage import Stage


class StageModule(LightningModule):
    pair: Pair
    stage: Stage
    history: History

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization, self._restored = False, False

    def critic_loss(self, scores: Tensor, real: bool) -> Tensor:
        """What a critic pays for each of its `scores` of real rows, or of generated ones. Wasserstein's, by default."""
        return critic_loss(scores, real)

    def generator_loss(self, scores: Tensor) -> Tensor:
        """What the generators pay for each of a critic's `scores` of their rows."""
        return -scores

    def training_step(self, batch: Round, batch_idx: int = 0) -> Losses:
        """One round of local steps at all the sites. It gives each site's mean losses."""
        with one_thread():
            return self.pair.training_step(batch)

    def validation_step(self, batch: object, batch_idx: int = 0) -> None:
        """A round brings its own held-out loss. Lightning's loop runs for the callbacks that wait for it."""

    def configure_optimizers(self) -> list[Optimizer]:
        return self.pair.configure_optimizers()

    def train_dataloader(self) -> "Rounds":
        return Rounds(self)

    def val_dataloader(self) -> list[int]:
        return [0]

    def begin(self, stage: Stage, history: History, seed: int) -> None:
        """Make `stage` the one that the next fit trains."""
        self.stage, self.pair, self.history, self._seed = stage, stage.pair.train(), history, seed
        # Plain functions, since a copy of a critic would otherwise copy this module too.
        game = Game(lambda scores, real: self.critic_loss(scores, real), lambda scores: self.generator_loss(scores))
        for each in (each for each in self.pair.modules() if isinstance(each, Critic)):
            each.game = game

    def next_round(self) -> Round:
        self.settle()
        return self.stage.round(len(self.history.records), self._seed)

    def settle(self) -> None:
        if self._restored:
            with seeded(self._seed, self.stage.name, "restored"):
                self.stage.after_restoring()
        self._restored = False

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Each process has other sites, and only the first one writes."""
        checkpoint["stage"] = self.stage.name
        if self.ranks.size > 1:
            own = {key: checkpoint[key] for key in ("state_dict", "optimizer_states") if key in checkpoint}
            checkpoint["other_ranks"] = self.ranks.gathered(move_data_to_device(own, "cpu"))[1:]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        others, ranks = checkpoint.get("other_ranks", []), self.ranks
        if (saved := (checkpoint.get("stage"), 1 + len(others))) != (self.stage.name, ranks.size):
            raise ConfigError(
                f'The checkpoint is of the stage "{saved[0]}" in {saved[1]} processes, and this is "{self.stage.name}" '
                f"in {ranks.size}. To go on from its weights, fit the model that load_from_checkpoint gives."
            )
        checkpoint |= others[ranks.rank - 1] if ranks.rank else {}
        self._restored = True


class Rounds:
    """An epoch of one item: the next round."""

    def __init__(self, module: StageModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Round]:
        yield self.module.next_round()
