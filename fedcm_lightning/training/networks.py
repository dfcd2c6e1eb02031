"""A study's proxies through tuning and fitting, without any row. A coordinator has these, as each site does."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.pair import Pair
from fedcm_lightning.models.proxies import Proxies, ProxyStack, Signature, group
from fedcm_lightning.models.structure import (
    Conditional,
    conditionals_for,
    covariate_columns,
    hidden_columns,
    input_width,
    is_saturated,
)
from fedcm_lightning.models.terms import TermPath
from fedcm_lightning.models.variables import Variables, variables_for
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.copies import Copies, has_many_gaps
from fedcm_lightning.training.growth.paths import path_of
from fedcm_lightning.training.growth.regression import MOST_LEVELS, Fit, Regression
from fedcm_lightning.training.optimizers import proxy_optimizer, proxy_schedule
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.tuning import PARTS, STRENGTHS, UNTUNED

DRAWING_ROUNDS, DRAWING_PACE = 60, 8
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


def growing(agreement: Agreement, settings: Settings) -> list[Conditional]:
    """The conditionals that start from grown terms. Those would flatten out in readings that are noisy."""
    if settings.private or not settings.objective.likelihood:
        return []
    variables = variables_for(agreement, settings)
    return [
        each
        for signature, members in signatures(agreement, variables).items()
        for each in members
        if signature.replicated and signature.mechanism.grows and signature.head.solved
        if not is_saturated(variables, each.inputs) or input_width(variables, each.inputs) > 2 * MOST_LEVELS
        if agreement.noise.keys().isdisjoint((each.column, *each.inputs))
    ]


def draws_cells(agreement: Agreement, settings: Settings) -> bool:
    """Whether so many cells are missing or noisy that the proxies have to settle together with their draws."""
    return bool(agreement.noise) or has_many_gaps(
        agreement, hidden_columns(agreement, variables_for(agreement, settings))
    )


def covariates_apart(agreement: Agreement, settings: Settings, grown: Collection[Fit]) -> bool:
    """Whether blocks of covariates have a stage of their own. No effect rests on them, unless cells are drawn."""
    variables = variables_for(agreement, settings)
    both = len({each.replicated for each in signatures(agreement, variables)}) == 2
    along = settings.private or hidden_columns(agreement, variables) or starts_solved(agreement, settings, grown)
    return both and bool(settings.objective.likelihood) and not along


def starts_solved(agreement: Agreement, settings: Settings, grown: Collection[Fit]) -> bool:
    """Whether so little is left to learn that the covariates' few rounds do for all the proxies."""
    stacks = signatures(agreement, variables_for(agreement, settings)).items()
    needed = {each for signature, members in stacks if signature.replicated for each in members if each.inputs}
    solved = bool(needed) and needed <= {each.conditional for each in grown if each.is_whole}
    return solved and settings.federation.rounds is None and not draws_cells(agreement, settings)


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
        self.growing, self.fits = growing(agreement, settings), dict[Conditional, Fit]()
        self._apart, self.draws_cells = covariates_apart(agreement, settings, ()), draws_cells(agreement, settings)
        self.proxies = self.module(stacks).to(device)
        self.proxies.objective, self.proxies.optimizer = objective, proxy_optimizer(settings.optimizer)
        federation, rounds = settings.federation, settings.federation.usual_rounds
        if federation.rounds is None and not settings.private and self.draws_cells:
            rounds = DRAWING_ROUNDS
        schedule = proxy_schedule(settings, rounds)
        self._schedules = {
            "tuning": proxy_schedule(settings, federation.tuning_rounds),
            "covariates": schedule.hurried(max(FEWEST_ROUNDS, rounds // 4)),
            "proxies": schedule,
        }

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
            if replicated and (name == "proxies" or (tuning and stack in self.tuned)):
                self._give_terms(stack, with_folds=not tuning)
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
        crossed = (
            name == "proxies" and self.copies.folds and any(each.signature.replicated for each in self.proxies.active)
        )
        validates = tuning or bool(crossed and settings.objective.likelihood)
        return Stage(
            name, self.proxies, shared=shared, stopping=settings.stopping if stops else None, validates=validates
        )

    @torch.no_grad()
    def take_weights(self, earlier: Mapping[Conditional, Generator]) -> None:
        """For the stacks that are about to train, from a finished run of all the study's sites."""
        own = [[*self.agreement.sites].index(site) for site in self.sites]
        for conditional, generator in (each for stack in self.proxies.active for each in stack.generators().items()):
            network, stored = generator.network, dict(earlier[conditional].network.named_parameters())
            for name, each in network.named_parameters():
                if name in stored and stored[name].shape[1:] == each.shape[1:]:
                    each.copy_(stored[name][own])
            if network.site_term is not None:  # a finished run has it in the bias
                network.site_term.copy_(stored["bias"][own] - stored["bias"].mean(0))
                network.bias -= network.site_term

    def start_from(self, fits: Sequence[Fit]) -> None:
        """Unless tuning is to decide, a proxy whose terms leave nothing to learn has its perceptron switched off."""
        self.fits, agreement, settings = {each.conditional: each for each in fits}, self.agreement, self.settings
        self._apart = covariates_apart(agreement, settings, fits)
        if starts_solved(agreement, settings, fits):
            self._schedules["proxies"] = self._schedules["covariates"]
        whole = {each.conditional for each in fits if each.is_whole and not settings.federation.tuning_rounds}
        for stack in self.proxies.stacks:
            if not whole.isdisjoint(stack.conditionals) and not self.draws_cells:
                strengths = torch.tensor([math.inf if each in whole else UNTUNED for each in stack.conditionals])
                stack.set_strength(strengths.repeat_interleave(stack.sites).view(-1, 1, 1, 1).to(self.device))
                stack.network.rest_if_unused()
                self._learned[stack] = _learning(stack)
            for index, conditional in enumerate(stack.conditionals):
                for sites, fit, _ in self._fitted(conditional):
                    stack.start_at(index, sites, fit.bias, fit.variance)

    def _fitted(self, conditional: Conditional) -> list[tuple[range, Fit, Regression | None]]:
        """For runs of sites, one after another: their fit, and their rows."""
        fit = self.fits.get(conditional) or Fit.empty(conditional, self.variables)
        return [(range(len(self.sites)), fit, None)]

    def _give_terms(self, stack: ProxyStack, with_folds: bool) -> None:
        if {*stack.conditionals}.isdisjoint(self.growing):
            return
        copies = stack.network.bias.shape[1]
        paths = [
            path_of(fit, self.variables, len(sites), copies, self.copies.folds * with_folds, rows)
            for each in stack.conditionals
            for sites, fit, rows in self._fitted(each)
        ]
        stack.network.grown = TermPath.joined(paths, stack.width).to(self.device)
        if self.draws_cells:  # the complete rows, which it was solved on, may be a biased few
            stack.network.grown.steps.data *= DRAWING_PACE
        self._learned[stack].add("network.grown.moved")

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
