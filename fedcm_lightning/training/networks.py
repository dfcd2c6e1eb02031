"""A study's proxies through tuning and fitting, without any row. A coordinator has these, as each site does."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.pair import Pair
from fedcm_lightning.models.proxies import Proxies, ProxyStack, Signature, group
from fedcm_lightning.models.structure import (
    Conditional,
    conditionals_for,
    covariate_columns,
    hidden_columns,
    is_saturated,
)
from fedcm_lightning.models.variables import Variables, variables_for
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.copies import Copies
from fedcm_lightning.training.optimizers import proxy_optimizer, proxy_schedule
from fedcm_lightning.training.stages import Stage
from fedcm_lightning.training.tuning import PARTS, STRENGTHS, UNTUNED

FEWEST_ROUNDS = 10  # of the covariates, which otherwise get a quarter of the others'


def signatures(
    agreement: Agreement, variables: Variables, site_terms: bool = False
) -> dict[Signature, list[Conditional]]:
    unreplicated = () if agreement.partial.undirected_edges else covariate_columns(agreement.graph)
    conditionals = conditionals_for(agreement, variables)
    apart = {each for each in conditionals if site_terms and agreement.has_site_term(each.column, each.inputs)}
    return group(conditionals, variables, agreement.shared, unreplicated, apart)


def tunes(agreement: Agreement, settings: Settings) -> bool:
    variables = variables_for(agreement, settings)
    flexible = any(_is_tuned(*each, variables) for each in signatures(agreement, variables).items())
    return bool(settings.objective.likelihood and settings.federation.tuning_rounds and flexible)


def covariates_apart(agreement: Agreement, settings: Settings) -> bool:
    """Whether blocks of covariates have a stage of their own. No effect rests on them, unless cells are drawn."""
    variables = variables_for(agreement, settings)
    both = len({each.replicated for each in signatures(agreement, variables)}) == 2
    return (
        both and bool(settings.objective.likelihood) and not (settings.private or hidden_columns(agreement, variables))
    )


def _is_tuned(signature: Signature, conditionals: Sequence[Conditional], variables: Variables) -> bool:
    saturated = all(is_saturated(variables, each.inputs) for each in conditionals)
    return signature.replicated and signature.mechanism.is_tuned(saturated)


class ProxyNetworks:
    """The proxies of `sites`, side by side."""

    module = Proxies

    def __init__(self, agreement: Agreement, settings: Settings, sites: Sequence[str], device: torch.device) -> None:
        self.agreement, self.settings, self.sites, self.device = agreement, settings, list(sites), device
        self.variables = variables_for(agreement, settings)
        self.hidden, objective = hidden_columns(agreement, self.variables), settings.objective
        if self.hidden and not objective.likelihood:
            raise ConfigError(
                f'Learning from the missing or noisy cells of "{self.hidden[0]}" takes a likelihood, which '
                f"objective={objective.name} lacks. Use objective=hybrid or objective=likelihood."
            )
        if not objective.likelihood and any(each.kind == "survival" for each in agreement.schema.values()):
            raise ConfigError(f"A time to an event takes a likelihood, which objective={objective.name} lacks.")
        self.copies = Copies.of(agreement, settings, self.hidden)
        own = torch.tensor([agreement.sites[site].rows for site in self.sites])
        site_terms = settings.federation.site_effects == "auto" and bool(objective.likelihood)
        with seeded(settings.seed, "proxies"):
            stacks = [
                ProxyStack(signature, members, self.variables, self._rows_behind(members), own)
                for signature, members in signatures(agreement, self.variables, site_terms).items()
            ]
            self.tuned = [each for each in stacks if _is_tuned(each.signature, each.conditionals, self.variables)]
            for stack in stacks:
                plain = objective.likelihood and stack.signature.replicated and stack not in self.tuned
                stack.set_strength(torch.tensor(math.inf if plain else UNTUNED))
                stack.network.rest_if_unused()
                if not objective.likelihood:
                    stack.add_critic(objective, settings.critics.hidden)
        self._learned = {stack: _learning(stack) for stack in stacks}
        self._apart = covariates_apart(agreement, settings)
        self.proxies = self.module(stacks).to(device)
        self.proxies.objective, self.proxies.optimizer = objective, proxy_optimizer(settings.optimizer)
        federation = settings.federation
        rounds = {"tuning": federation.tuning_rounds, "proxies": federation.rounds}
        self._schedules = {name: proxy_schedule(settings, each) for name, each in rounds.items()}
        self._schedules["covariates"] = self._schedules["proxies"].hurried(max(FEWEST_ROUNDS, federation.rounds // 4))

    def stage(self, name: str) -> Stage:
        """In "tuning", each copy is one strength of decay; "proxies" has `Copies`, and "covariates" one copy."""
        tuning, settings = name == "tuning", self.settings
        for stack in self.proxies.stacks:
            stack.share_of_rows, replicated = 1 - 1 / PARTS if tuning else 1.0, stack.signature.replicated
            if tuning and stack in self.tuned:
                stack.replicate(len(STRENGTHS))
                stack.set_strength(torch.tensor(STRENGTHS, device=self.device)[:, None, None])
            elif name == "proxies" and replicated:
                stack.replicate(len(self.copies))
            learns = {
                "covariates": not replicated,
                "tuning": stack in self.tuned or bool(self.hidden),  # hidden cells are drawn from every stack
                "proxies": replicated or not self._apart,
            }[name]
            for path, each in stack.named_parameters():
                each.requires_grad_(learns and path in self._learned[stack])
        self.proxies.schedule = self._schedules[name]
        shared: dict[Pair, Tensor] = {stack: self.site_rows(stack) for stack in self.proxies.shared_stacks}
        # The loss is no measure of fit against critics, nor while hidden cells are redrawn, and privacy hides it.
        stops = not (tuning or self.hidden or settings.private) and settings.objective.likelihood
        return Stage(name, self.proxies, shared=shared, stopping=settings.stopping if stops else None, validates=tuning)

    def keep(self, strengths: Mapping[int, Tensor]) -> None:
        """End the tuning of these stacks, by their number, with each conditional's choice, `(conditionals, sites)`."""
        stacks = []
        for index, stack in enumerate(self.proxies.stacks):
            if stack not in self.tuned:
                stacks.append(stack)
                continue
            # A coordinator isn't told the choice for a stack that stays at the sites.
            choice = strengths.get(index, torch.zeros(len(stack.conditionals), 1).long())
            stack.keep(choice.to(self.device).expand(-1, stack.sites).flatten())
            with seeded(self.settings.seed, "parts"):
                parts = _by_depth(stack, choice[:, 0].tolist()) if stack.signature.shared else [stack]
            self._learned |= {each: _learning(each) for each in parts}
            stacks += parts
        self.proxies.hold(stacks)

    def site_rows(self, stack: ProxyStack) -> Tensor:
        """The rows that weigh the study's sites in a shared stack's average, `(conditionals, sites)`."""
        rows = [[*self.agreement.contributions(each.column, each.inputs).values()] for each in stack.conditionals]
        return torch.tensor(rows, dtype=torch.float32, device=self.device)

    def _rows_behind(self, conditionals: Sequence[Conditional]) -> Tensor:
        def behind(each: Conditional) -> list[int]:
            if each.column in self.agreement.shared:
                return [sum(self.agreement.contributions(each.column, each.inputs).values())] * len(self.sites)
            return [self.agreement.sites[site].rows for site in self.sites]

        return torch.tensor([*map(behind, conditionals)])


def _learning(stack: ProxyStack) -> set[str]:
    return {path for path, each in stack.named_parameters() if each.requires_grad}


def _by_depth(stack: ProxyStack, choices: Sequence[int]) -> list[ProxyStack]:
    """The plain conditionals apart from the others, so that they neither compute nor send what they switched off."""
    plain, flexible = ([at for at, each in enumerate(choices) if bool(each) == deep] for deep in (False, True))
    return [stack.among(plain), stack.among(flexible)] if plain and flexible else [stack]
