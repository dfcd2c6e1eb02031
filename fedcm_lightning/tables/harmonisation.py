"""The coordinator's side: one schema from the sites' summaries."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedcm_lightning.errors import SMALLEST_COUNT, DataError, closest
from fedcm_lightning.tables.columns import COLUMN_TYPES, ColumnType, Declared, Parts
from fedcm_lightning.tables.declared import Types, declared_type
from fedcm_lightning.tables.histograms import are_codes, has_few_levels, has_shape, has_tail, may_be_codes
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.tables.schema import Schema
from fedcm_lightning.tables.summary import Remainder, SiteSummary, counted_as_codes, described_parts, pooled_histogram
from fedcm_lightning.tables.types.discrete import Discrete
from fedcm_lightning.tables.types.image import Image
from fedcm_lightning.tables.types.numeric import Numeric

_PER_RARE_VALUE = 3  # people, on average
_MOST_OTHERS = 0.05  # of a column's numbers, which may be too rare to be levels

REST = "the other sites"  # among a column's parts

Rest = Mapping[str, Remainder] | None  # by column


def agree(
    summaries: Mapping[str, SiteSummary], columns: Sequence[str], types: Types = None, kinds: int = 0, rest: Rest = None
) -> Schema:
    """The type, levels and scaling of each of `columns`, from the sites' summaries alone. An image has `kinds`."""
    known = {name for summary in summaries.values() for name in summary.columns}
    agreed = []
    for name in columns:
        declared = declared_type(name, types)
        if name not in known:
            raise DataError(f'No site has a column "{name}"{closest(name, known)}.')
        if not any(summary.observed(name) for summary in summaries.values()):
            raise DataError(f'Column "{name}" is empty at every site. Leave it out, or check dataset.missing.')
        if not (parts := all_parts(summaries, name, rest)):
            raise DataError(
                f'Fewer people than the smallest count have any one label of "{name}", or any value at all. Group its '
                f"labels, or leave it out. {SMALLEST_COUNT}"
            )
        column = _column(name, parts, declared)
        agreed.append(column.withholding(parts, rest[name]) if rest and name in rest and rest[name].unnamed else column)
    return Schema(each.with_kinds(kinds) if isinstance(each, Image) else each for each in agreed)


def all_parts(summaries: Mapping[str, SiteSummary], name: str, rest: Rest) -> Parts:
    """What the sites tell of a column one by one, and what they tell only together."""
    together = {REST: rest[name]} if rest and name in rest and rest[name].observed else {}
    return {**described_parts(summaries, name), **together}


def are_levels(counts: Mapping[float, int], others: int, declared: Declared, is_outcome: bool = False) -> bool:
    """Whether numbers may be levels, from the `counts` of the common ones and the number of `others`.

    Those are 1 where they are few. Levels would lose them, so they must be neither a declared count's nor many
    outcomes.
    """
    if not counts:
        return False
    values, sizes = np.array(sorted(counts.items())).T
    if (others and declared.numeric) or (others > 1 and is_outcome and values[0] == 0 and declared.type is None):
        return False
    others *= others > 1
    if others and has_tail(values, sizes):
        return False  # as levels, a count would lose its tail
    whole = others <= _MOST_OTHERS * sizes.sum()
    if has_few_levels(values, sizes):  # where many people have other numbers, these few are only its commonest
        return whole and (
            has_few_levels(values, sizes, others // _PER_RARE_VALUE)
            or (declared.type is None and are_codes(values, sizes))
        )
    return declared.type is None and others <= sizes.sum() and are_codes(values, sizes)


def _column(name: str, parts: Parts, declared: Declared) -> ColumnType:
    """The type that the summaries name, or else labels or quantities."""
    kind: str | None
    if len(named := {part.type for part in parts.values()}) > 1:
        kind, site = next((part.type, site) for site, part in parts.items() if part.type)
        raise DataError(
            f'Column "{name}" is of the type {kind} at "{site}", but not at every site. Save it alike, or declare its '
            "type in dataset.types."
        )
    if kind := named.pop():
        return COLUMN_TYPES[kind].agree(name, parts, declared)
    labelled = [site for site, part in parts.items() if not part.numeric or part.categorical]
    uncounted = [site for site, part in parts.items() if not part.levels]
    if declared.discrete or labelled:
        if uncounted:
            raise DataError(
                f'Column "{name}" holds quantities at {listing(uncounted)} but categories at '
                f"{listing(labelled) or 'another site'}. Recode the labels with dataset.recode, mark them as missing "
                "with dataset.missing, or give the column's type in dataset.types at every site."
            )
        return Discrete.agree(name, parts, declared)
    if uncounted and declared.type is None and (codes := _code_range(parts)):
        return Discrete(name, "categorical", tuple(codes), tuple(map(float, codes)))
    kind = None if uncounted else _kind_of_levels(parts, declared)
    numbers = COLUMN_TYPES[str(declared.type)] if declared.numeric else Numeric
    return Discrete.agree(name, parts, Declared(kind)) if kind else numbers.agree(name, parts, declared)


def _code_range(parts: Parts) -> range | None:
    """All the codes, where a few small or skewed sites sent no counts but their moments fit the others' codes."""
    silent = [part for part in parts.values() if not part.levels]
    if 2 * sum(part.observed for part in silent) > sum(part.observed for part in parts.values()):
        return None
    if not counted_as_codes(parts):
        return None
    top = int(pooled_histogram(parts)[0][-1])
    # No numbers between 0 and `top` can have a larger variance (Bhatia and Davis, 2000).
    fits = all(not part.negative and part.variance <= part.mean * (top - part.mean) for part in silent)
    return range(0 if any(part.zeros for part in parts.values()) else 1, top + 1) if fits else None


def _kind_of_levels(parts: Parts, declared: Declared) -> str | None:
    """The discrete kind of a column of numbers; None where they are quantities."""
    values, counts = pooled_histogram(parts)
    few = has_few_levels(values, counts)
    if declared.numeric:
        return "count" if few and declared.type == "count" else None
    if len(values) == 2 and few:
        return "binary"
    if few and may_be_codes(values, counts) and has_shape(values, counts):
        return "count" if counts[-1] < counts.max() / 20 else "categorical"
    return "categorical" if few or are_codes(values, counts) else None
