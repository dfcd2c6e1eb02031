"""The generator of one column."""

import torch
from torch import Tensor, nn

from fedcm_lightning.models.heads import Mixture
from fedcm_lightning.models.latents import Scope
from fedcm_lightning.models.layers import Network, concatenate, main_copy
from fedcm_lightning.models.rank_critic import RankCritic, rank
from fedcm_lightning.models.structure import Conditional, bent, cosines, input_parts, input_width
from fedcm_lightning.models.variables import Features, Variable, Variables
from fedcm_lightning.tables import Numeric


class Generator(nn.Module):
    """A column given its inputs and the classes of the latents in `scope`.

    With latents, the network has one set of outputs that all joint classes share, and one more for each joint class.
    """

    def __init__(self, conditional: Conditional, variable: Variable, network: Network, scope: Scope = ()) -> None:
        super().__init__()
        self.column, self.inputs = conditional.column, conditional.inputs
        self.variable, self.network, self.scope = variable, network, scope
        self.critic: RankCritic | None = None  # it corrects the draws, and nothing else

    @classmethod
    def untrained(
        cls, conditional: Conditional, variables: Variables, scope: Scope = (), classes: int = 1, curves: bool = False
    ) -> "Generator":
        variable = variables[conditional.column]
        sets = 1 + classes ** len(scope) if scope else 1
        inputs = input_width(variables, conditional.inputs)
        network = variable.mechanism.network(inputs, sets * variable.head.outputs, confounded=bool(scope))
        network.add_curves(len(bent(variables, conditional.inputs)) * curves, variable.head.leads)
        return cls(conditional, variable, network, scope)

    @torch.no_grad()
    def tell_apart(self, latent: int, classes: int) -> None:
        """Start the classes of `latent` on different values of this column, so that the others can lean on them."""
        head = self.variable.head
        start = 0.5 * torch.randn(classes, head.outputs)
        if isinstance(head, Mixture):
            start *= 0.1
        if head.leads:
            start[:, 0] = torch.linspace(-1.3, 1.3, classes) / len(self.scope) ** 0.5
        by_class = self.network.bias[0, 0, head.outputs :].view(*[classes] * len(self.scope), head.outputs)
        by_class += start.view(*(classes if each == latent else 1 for each in self.scope), head.outputs)

    @property
    def log_scale(self) -> Tensor:
        return self.network.log_scale

    def by_class(self, features: Features) -> Tensor:
        """The head's parameters for each joint class, `(sites, copies, classes, outputs, rows)`."""
        if self in features.outputs:
            return features.outputs[self]
        parts = input_parts(features, self.inputs)
        if self.network.terms:
            key = tuple(bent(features.variables, self.inputs)), self.network.terms
            if key not in features.cosines:
                features.cosines = {key: cosines(features, *key)}
            parts.append(features.cosines[key])
        x = concatenate(parts) if parts else self.log_scale.new_zeros(1, 1, 1, 1)
        sets = self.network(x).unflatten(2, (-1, self.variable.head.outputs))
        if not self.scope:
            return sets
        common, own = sets.split([1, sets.shape[2] - 1], 2)
        return common + own

    def params(self, features: Features, joint_class: Tensor | None = None) -> Tensor:
        """The head's parameters, `(sites, copies, outputs, rows)`, for each row's `joint_class`.

        Where there are more classes than rows of `features`, each row stands for as many in a run.
        """
        params = self.by_class(features)
        if joint_class is None:
            return params[:, :, 0]
        sites, copies, _, outputs, rows = params.shape
        index = joint_class.unflatten(-1, (rows, -1)).mT.unsqueeze(3).expand(sites, copies, -1, outputs, -1)
        return params.gather(2, index).movedim(2, -1).flatten(-2)

    def log_prob(self, features: Features, code: Tensor) -> Tensor:
        """`(sites, copies, classes, rows)`."""
        return self.variable.head.log_prob(self.by_class(features), self.log_scale.unsqueeze(2), code.unsqueeze(2))

    def draw(self, features: Features, noise: Tensor, joint_class: Tensor | None = None) -> Tensor:
        head, params = self.variable.head, self.params(features, joint_class)
        if self.critic is None or not isinstance(head, Mixture):
            return head.draw(params, self.log_scale, noise)
        return self.critic.draw(head, self._read(features), params, self.log_scale, noise)

    @torch.no_grad()
    def fit_critic(self, features: Features, weights: Tensor) -> None:
        """Keep a critic if some site's rows differ in shape from the main copy's draws."""
        head, code = self.variable.head, features.codes[self.column]
        if self.scope or type(head) is not Mixture:
            return
        main, column = main_copy(self), self.variable.column
        params, value = main.params(features), code[:, :, :1]
        if isinstance(column, Numeric) and column.integer:  # a sample is rounded afterwards
            value = value + (torch.rand(value.shape[-1]) - 0.5) / column.std
        ranks = rank(head.shape(params), (value - params[:, :, :1]) * torch.exp(-main.log_scale))[:, :, 0]
        critic = RankCritic((inputs := self._read(features)).shape[2])
        if critic.fit(
            inputs, params.expand(-1, -1, -1, ranks.shape[-1]), ranks, weights * (code[:, :, 1] if head.spike else 1)
        ):
            self.critic = critic

    def _read(self, features: Features) -> Tensor:
        parts = input_parts(features, self.inputs)
        return concatenate(parts) if parts else self.log_scale.new_zeros(1, 1, 1, 1)
