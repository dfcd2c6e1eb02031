"""Generators, critics and the deep causal model.

Every tensor has two leading member axes, `(sites, copies, ...)`, and rows come last. All members step as one batched
matrix product and nothing mixes them. Either axis may have size one, which broadcasts.
"""

import fedcm_lightning.models.hazards  # noqa: F401
