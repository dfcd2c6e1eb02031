"""The test of conditional independence under measurement error."""

import numpy as np

from anchored.problem import Problem


def dependence(problem: Problem, eta: float, nodes: np.ndarray, given: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The squared partial correlation of each node with each of its others, scaled to follow Fisher's z.

    With S the sampled covariance, N the diagonal of all noise, and a and b the vectors that residualise the two
    variables under S - N, it is (a'(S - N)b)^2 / ((a'Sa)(b'Sb) + (a'Nb)^2). The plain partial correlation of
    S - N would ignore the noise's share in the sampling error, and reject far too often.

    Shapes: nodes (tests,), given (tests, size), others and the result (tests, others).
    """
    latent, noise = problem.latent(eta), problem.noise(eta)
    ends = np.column_stack([nodes, others])
    starts = given[:, :, None] * problem.width
    cross = latent.take(starts + ends[:, None, :])  # (tests, size, 1 + others)
    slopes = np.linalg.inv(latent.take(starts + given[:, None, :])) @ cross
    leak = slopes * noise[given][:, :, None]
    variance = (np.diag(latent) + noise)[ends] + np.einsum("tse,tse->te", slopes, leak - cross)
    residual = latent.take(nodes[:, None] * problem.width + others) - (slopes[:, None, :, 0] @ cross)[:, 0, 1:]
    shared = (slopes[:, None, :, 0] @ leak)[:, 0, 1:]
    # An "other" that is itself conditioned on has no residual; the floor keeps its meaningless ratio finite.
    evidence = residual**2 * problem.weights[nodes[:, None], others]
    return evidence / np.maximum(variance[:, :1] * variance[:, 1:] + shared**2, np.finfo(float).tiny)


def dependence_given_rest(problem: Problem, eta: float, members: np.ndarray) -> np.ndarray:
    """`dependence` for every pair of each set given the set's other members, from one inverse a set.

    Shapes: members (sets, size), the result (sets, size, size), with a zero diagonal.
    """
    precision = np.linalg.inv(problem.latent(eta)[members[:, :, None], members[:, None, :]])
    noise = problem.noise(eta)[members]
    # With P the precision and M = PNP, a and b are the columns of P[:, pair] P[pair, pair]^-1.
    # They are scaled here by that block's determinant, which cancels in the ratio.
    spread = (precision * noise[:, None, :]) @ precision
    p_i, m_i = (np.einsum("sii->si", matrix)[:, :, None] for matrix in (precision, spread))
    p_j, m_j = p_i.swapaxes(1, 2), m_i.swapaxes(1, 2)
    determinant = p_i * p_j - precision**2
    variance = determinant * p_j + p_j**2 * m_i - 2 * p_j * precision * spread + precision**2 * m_j
    shared = (p_i * p_j + precision**2) * spread - precision * (p_j * m_i + p_i * m_j)
    pairs = ~np.eye(members.shape[1], dtype=bool)
    return np.divide(
        (precision * determinant) ** 2 * problem.weights[members[:, :, None], members[:, None, :]],
        variance * variance.swapaxes(1, 2) + shared**2,
        out=np.zeros_like(precision),
        where=pairs,
    )
