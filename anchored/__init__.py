"""Causal discovery from noisy, privacy-protected data across sites."""

from anchored.discovery import discover
from anchored.errors import DiscoveryError, DiscoveryWarning
from anchored.noise import Additive, Dropout, Moments
from anchored.result import Result
from anchored.summary import Summary, summarize

__all__ = [
    "Additive",
    "DiscoveryError",
    "DiscoveryWarning",
    "Dropout",
    "Moments",
    "Result",
    "Summary",
    "discover",
    "summarize",
]
