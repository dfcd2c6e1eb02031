"""Columns with one value and blanks, where a blank may mean "no" or a missing cell."""

from collections import Counter
from collections.abc import Iterable, Iterator

from fedcm_lightning.tables.columns import Extents, Parts
from fedcm_lightning.tables.labels import Level, level_key, listing

_TICKS = frozenset(
    {1.0, "x", "yes", "y", "checked", "ticked", "present", "on", "+", "*", "ja", "j", "oui", "sí", "si", "sim"}
    | {*"\N{CHECK MARK}\N{HEAVY CHECK MARK}\N{BALLOT X}\N{SQUARE ROOT}\N{BALLOT BOX WITH CHECK}\N{MULTIPLICATION SIGN}"}
)
_NEGATIVES = (0.0, "no", "n", "none")
FEWEST_BLANKS = 0.02  # of the rows
_BESIDE_STRAYS = 0.25  # the same, where a few cells have another value


def tick_ambiguities(name: str, parts: Parts, sites: Extents, coarse: bool, alpha: float) -> Iterator[str]:
    """`coarse` says that a few cells have labels that the `parts` don't name."""
    counts = {site: Counter[Level]() for site in parts}
    for site, part in parts.items():
        for level, count in zip(part.levels, part.counts, strict=True):
            counts[site] += Counter({1.0 if level_key(level) in _TICKS else level_key(level): count})
    if len(pooled := sum(counts.values(), Counter[Level]())) == 1:
        blank = sum(each.rows * each.blank for each in sites.values()) / sum(each.rows for each in sites.values())
        if (blank >= _BESIDE_STRAYS and 1.0 in pooled) if coarse else blank >= FEWEST_BLANKS:
            yield _message(name, parts, [site for site in sites if sites[site].blank], "blanks={}")
        return
    varied = [site for site in sites if len(counts.get(site, ())) > 1]
    reference = sum((counts[site] for site in varied), Counter[Level]()) or pooled
    usual = sum(sites[site].blank for site in varied) / max(1, len(varied))

    def is_ticked(site: str) -> bool:
        """Its blanks could be the levels that it lacks."""
        ((level, count),) = counts[site].items()
        share, surplus = reference[level] / reference.total(), sites[site].blank - usual
        lacking = (1 - share) * (share > 0 or level != 1.0)
        needed = max(lacking / 3, _BESIDE_STRAYS if parts[site].withheld else 0.05)
        return level not in _NEGATIVES and share**count < alpha and surplus >= needed

    if ticked := [site for site in sites if len(counts.get(site, ())) == 1 and is_ticked(site)]:
        yield _message(
            name, {site: parts[site] for site in ticked}, ticked, f"per_site={{{ticked[0]}:{{blanks:{{}}}}}}"
        )


def _message(name: str, parts: Parts, sites: Iterable[str], setting: str) -> str:
    levels = dict.fromkeys(level for part in parts.values() for level in part.levels)
    no = "0" if all(part.numeric for part in parts.values()) else "no"
    return (
        f"holds only {listing(levels)} and blanks at {listing(sites)}, like a tick box. If a blank means no, and isn't "
        f"a missing cell, set dataset.{setting.replace('{}', f'{{{name}:{no}}}')}."
    )
