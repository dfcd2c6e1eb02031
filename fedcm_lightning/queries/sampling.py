"""Samples from the DCM, with or without interventions."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.diagnostics.support import outside_the_data
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import identify
from fedcm_lightning.models.layers import main_copy, one_site
from fedcm_lightning.training.trained import CPU, Trained

CHUNK = 2**14


@torch.no_grad()
def sample(trained: Trained, rows: int, do: Mapping[str, float], seed: int) -> np.ndarray:
    """Encoded `(rows, columns)`. Each row comes from a site drawn by row count; none is a real row."""
    variables = trained.dcm.variables
    origin = np.random.default_rng(seed).choice(len(trained.sites), rows, p=trained.shares)
    encoded, main = np.empty((len(variables), rows), dtype=np.float32), main_copy(trained.dcm).to(trained.device)
    with trained.device if trained.device != CPU else nullcontext():
        fixed = {name: variables[name].code(torch.full((1, 1, 1), value)) for name, value in do.items()}
        for index, site in enumerate(trained.sites):
            dcm, positions = one_site(main, index), np.flatnonzero(origin == index)
            with seeded(seed, "sample", site):
                for start in range(0, len(positions), CHUNK):
                    codes = dcm.sample(fixed, len(chunk := positions[start : start + CHUNK])).codes
                    values = (
                        each.possible_value(codes[name])[0, 0].expand(len(chunk)) for name, each in variables.items()
                    )
                    encoded[:, chunk] = torch.stack([*values]).cpu().numpy()
    return encoded.T


def sampling_warnings(trained: Trained, do: Mapping[str, float]) -> list[Finding]:
    agreement = trained.agreement
    rest = [name for name in agreement.schema if name not in do]
    if not do or not rest:
        return []
    verdict, notes = identify(agreement.graph, list(do), rest), outside_the_data(Batched.of(trained), [do])
    if not verdict.identifiable:
        notes.append(
            Finding(
                "unidentified", f"{verdict} These samples come from one of many models that fit the data equally well."
            )
        )
    if edges := agreement.partial.edges_that_matter(list(do)):
        chosen = ", ".join(f"{a} -> {b}" if a in agreement.graph.parents(b) else f"{b} -> {a}" for a, b in edges)
        notes.append(
            Finding(
                "undirected",
                f"These samples assume {chosen}, but the graph leaves that undirected. Settle it in the graph.",
            )
        )
    return notes
