"""The coordinator's checks of what a site sends. Each raises ValueError with the reason."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedcm_lightning.data import SiteSummary
from fedcm_lightning.data.limits import MAX_ROWS
from fedcm_lightning.deployment.messages import Message
from fedcm_lightning.training.stages import LARGEST_LOSS

_LARGEST_ENTRY = 1e20  # far above any weight or moment that training gives, and far below what overflows an average


def vetted_summary(reply: Message) -> SiteSummary:
    summary = SiteSummary.from_dict(reply.body)
    if not _is_count(summary.rows, MAX_ROWS) or not summary.rows:
        raise ValueError(f"its row count, {summary.rows!r}, is impossible")
    for name, column in summary.columns.items():
        counts = (column.observed, column.zeros, *column.counts)
        moments = (column.mean, column.variance, column.log_mean, column.log_variance)
        if not all(_is_count(each, summary.rows) for each in counts) or len(column.levels) != len(column.counts):
            raise ValueError(f'its counts of "{name}" are impossible')
        if not all(map(math.isfinite, moments)) or column.variance < 0:
            raise ValueError(f'its moments of "{name}" are impossible')
    return summary


def vetted_tensors(reply: Message, shapes: Sequence[Sequence[int]], finite: bool = True) -> Sequence[Tensor]:
    if [(tuple(each.shape), each.dtype) for each in reply.tensors] != [(tuple(each), torch.float32) for each in shapes]:
        raise ValueError("its tensors have the wrong shape or type")
    if finite and not all(bool((each.abs() < _LARGEST_ENTRY).all()) for each in reply.tensors):
        raise ValueError("it holds NaN or an enormous number")
    return reply.tensors


def vetted_update(reply: Message, shapes: Sequence[Sequence[int]], squares: Sequence[int], rows: int) -> Message:
    """`squares` are the positions of Adam's second moments: a negative one would make every site's step NaN."""
    tensors, loss = vetted_tensors(reply, shapes), reply.body["loss"]
    if reply.body["rows"] != rows:
        raise ValueError(f"its row count, {reply.body['rows']!r}, isn't the {rows} of its summary")
    if any(bool((tensors[index] < 0).any()) for index in squares):
        raise ValueError("it holds a negative second moment")
    if loss is not None and not abs(loss) < LARGEST_LOSS:
        raise ValueError("its loss diverged, for which a lower federation.lr may help")
    return reply


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 0 <= value <= most
