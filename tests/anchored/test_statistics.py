"""The tests, the fit and the searches against brute force."""

from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import minimize

from anchored.independence import dependence, dependence_given_rest
from anchored.knowledge import knowledge_of
from anchored.model import regressed
from anchored.orders import first_order, search_orders
from anchored.parents import LinearChooser
from anchored.pooling import pool
from anchored.problem import Problem
from anchored.sites import sites_of
from anchored.sparsest import sparsest_permutation
from benchmarks.discovery_data import Simulation


def problem_of(table, alpha=0.01, **known):
    moments = pool(sites_of(table, None), None)
    everywhere = np.ones(moments.covariance.shape)
    return Problem(moments, knowledge_of(moments.columns, **known), alpha, True, everywhere[0] > 0, everywhere)


def strength(problem, eta, node, given, other):
    return dependence(problem, eta, np.array([node]), np.array([given], dtype=int), np.array([[other]])).item()


def test_the_independence_test_keeps_its_level(simulate):
    problems = [problem_of(simulate({"AB": 0.8, "BC": 0.8}, 2000, 1.0, seed), alpha=0.05) for seed in range(400)]
    rejected = [strength(problem, 1.0, 0, [1], 2) > problem.critical(1) for problem in problems]
    assert 0.025 < np.mean(rejected) < 0.08


def test_both_forms_of_the_test_follow_the_formula(table):
    problem, eta, given = problem_of(table), 0.2, [1, 3, 4]
    sampled, latent = table.sort_index(axis=1).cov().to_numpy(), problem.latent(0.2)
    a, b = np.eye(6)[[0, 2]]
    a[given], b[given] = -np.linalg.solve(latent[np.ix_(given, given)], latent[np.ix_(given, [0, 2])]).T
    expected = (a @ latent @ b) ** 2 / ((a @ sampled @ a) * (b @ sampled @ b) + (eta * a @ b) ** 2)
    assert strength(problem, eta, 0, given, 2) == pytest.approx(expected)
    assert dependence_given_rest(problem, eta, np.array([[0, 2, *given]]))[0, 0, 1] == pytest.approx(expected)


def test_the_fit_reaches_the_optimum_of_a_general_optimiser(simulate):
    table = simulate({"AB": 0.8, "BC": 0.7, "CD": -0.7, "DE": 0.6, "uB": 0.7, "uE": 0.7}, rows=2000)
    dag, sampled = np.eye(5, k=1, dtype=bool), table.sort_index(axis=1).cov().to_numpy()

    def score(values):
        total, residuals = np.linalg.inv(np.eye(5) - np.diag(values[:4], k=-1)), np.diag(values[4:9])
        residuals[1, 4] = residuals[4, 1] = values[9]
        sigma = total @ residuals @ total.T + values[10] * np.eye(5)
        return 2000 * (np.linalg.slogdet(sigma)[1] + np.trace(np.linalg.solve(sigma, sampled))) + 8 * np.log(2000)

    peer = minimize(
        score,
        [0.8, 0.7, -0.7, 0.6, 1, 1.5, 1, 1, 1.5, 0.5, 0.25],
        method="L-BFGS-B",
        bounds=[(-2, 2)] * 4 + [(0.1, 3)] * 7,
    )
    model = regressed(problem_of(table, confounded=[("B", "E")]), dag, 0.0).fitted()
    assert model.score == pytest.approx(peer.fun, abs=0.05)
    assert model.eta == pytest.approx(peer.x[10], abs=0.003)


def test_the_standard_error_of_eta_matches_its_spread(simulate):
    dag, chain = np.eye(4, k=1, dtype=bool), {"AB": 0.8, "BC": 0.8, "CD": 0.8}
    fits = [regressed(problem_of(simulate(chain, 2000, seed=seed)), dag, 0.1).fitted() for seed in range(150)]
    stated = np.mean([np.sqrt(fit.uncertainty[-1, -1]) for fit in fits])
    assert stated == pytest.approx(np.std([fit.eta for fit in fits]), rel=0.2)


def test_the_score_test_predicts_the_gain_of_adding_an_edge(simulate):
    table = simulate({"AB": 0.8, "BC": 0.8, "CD": 0.8, "DE": 0.8, "AE": 0.05})
    problem, dag, added = problem_of(table), np.eye(5, k=1, dtype=bool), np.eye(5, k=4, dtype=bool)
    without, including = (regressed(problem, each, 0.2).fitted() for each in (dag, dag | added))
    gain = without.score - including.score + problem.penalty
    assert without.score_tests(added, 1)[0, 4] == pytest.approx(gain, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_the_sparsest_permutation_is_the_sparsest_of_all(seed):
    problem = problem_of(Simulation.draw(5, 3, seed).table(500))

    def edges(order):
        return sum(
            strength(problem, 0.1, order[at], [each for each in order[:at] if each != other], other)
            > problem.critical(at - 1)
            for at in range(5)
            for other in order[:at]
        )

    assert sparsest_permutation(problem, 0.1)[0].sum() == min(map(edges, permutations(range(5))))


def test_the_thorough_search_leaves_a_local_optimum():
    def gain(seed):
        problem = problem_of(Simulation.draw(20, 3, seed).table(5000, error_variance=0))
        order = first_order(problem.moments.covariance, problem.knowledge)
        dags = (search_orders(LinearChooser(problem, 0), order, thorough=each)[1] for each in (False, True))
        quick, thorough = (regressed(problem, dag, 0).score for dag in dags)
        return quick - thorough

    gains = [gain(seed) for seed in range(3)]
    assert min(gains) > -0.01
    assert max(gains) > 10
