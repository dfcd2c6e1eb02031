"""A site's long table, as one row for each unit and period, in that order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import DataError
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.cleaning import NOTES
from fedcm_lightning.tables.columns import DESIGN, MARK, TIME, UNIT, Declared
from fedcm_lightning.tables.limits import MAX_PERIODS, MAX_ROWS, enforce
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.types.survival import causes_of

NO_EVENT = 0
FEWEST_EVENTS = 3  # that show a column to be one
SLACK = 1e-6  # of a period


def assemble(parts: Mapping[str, pd.Series], declared: Declared, site: str) -> pd.Series:
    """In each row, the cause of the event that fell in its period, or `NO_EVENT`."""
    (cells,) = parts.values()
    causes = {old: NO_EVENT if new is None else new for old, new in causes_of(cells, declared.options).items()}
    as_text = any(isinstance(each, str) for each in causes.values())
    return (
        cells.astype(object).map({old: str(new) if as_text else new for old, new in causes.items()}).astype("category")
    )


def in_periods(
    site: str,
    table: pd.DataFrame,
    times: pd.Series,
    stops: pd.Series | None,
    period: float | None,
    events: Sequence[str],
) -> pd.DataFrame:
    """With the `TIME` at which each row's period starts. Dates count in days from their unit's first."""

    def refuse(rows: pd.Series, fault: str) -> None:
        if rows.any():
            raise DataError(f'At site "{site}", {rows.sum():,} rows of the long table {fault}.')

    units, name = table[UNIT], times.name
    origin = times.groupby(units).transform("min") if times.dtype.kind == "M" else None
    starts, ends = (None if each is None else _numbers(each, origin) for each in (times, stops))
    assert starts is not None
    refuse(~np.isfinite(starts if ends is None else starts + ends), "have no number or date for their time")
    order = pd.DataFrame({"unit": pd.factorize(units)[0], "start": starts}).sort_values(["unit", "start"]).index
    table, starts = table.loc[order], starts[order]
    later, steps = table[UNIT].duplicated(), starts.diff()
    refuse(later & (steps == 0), f'have the same unit and "{name}" as another. Keep one row for each period')
    refuse(
        ~later & (starts != starts.min()),
        f'start their unit after "{name}" {starts.min():g}, where others start. Count the time from each unit\'s own '
        "start, which dataset.derive can do",
    )
    for event in events:
        ended = table[event].notna() & (table[event].astype(str) != str(NO_EVENT))
        refuse(
            later & ended.shift(fill_value=False),
            "come after their unit's event. It ends the follow-up, so leave them out",
        )
    if ends is None:
        step = period or steps[later].min()
        refuse(
            later & ((steps / step - 1).abs() > SLACK),
            f"don't start {step:g} after their unit's row before: there is a gap, or the steps are uneven. Add the "
            "missing periods, end the unit before the gap, or state dataset.stop and dataset.period",
        )
        found = table.assign(**{TIME: starts})
    else:
        if period is None:
            raise DataError("Start and stop rows are cut into periods. Give their length in dataset.period.")
        ends, slack = ends[order], SLACK * period
        refuse(ends <= starts, "don't stop after they start")
        refuse(later & (starts < ends.shift() - slack), "overlap their unit's row before. Correct them")
        refuse(
            later & (starts > ends.shift() + slack),
            "start after their unit's row before has stopped, which leaves a gap",
        )
        found = _cut(table, starts.to_numpy(), ends.to_numpy(), period, events, site)
    enforce(
        int(found[UNIT].value_counts().max()), MAX_PERIODS, "periods", f'A unit of site "{site}"', "Use longer ones."
    )
    return found.reset_index(drop=True)


def _numbers(cells: pd.Series, origin: pd.Series | None) -> pd.Series:
    cells = cells - origin if origin is not None and cells.dtype.kind == "M" else cells
    return (
        cells / pd.Timedelta(days=1) if cells.dtype.kind == "m" else pd.to_numeric(cells, errors="coerce").astype(float)
    )


def _cut(
    table: pd.DataFrame, starts: np.ndarray, ends: np.ndarray, period: float, events: Sequence[str], site: str
) -> pd.DataFrame:
    """A period has the values that held as it began, and the event that fell in it.

    Where a unit left amid a period with no event, that period's outcome is unknown. Half of those periods count as
    spared, as in a life table: the ones of which the unit saw at least half.
    """
    origin = starts.min()
    first, last = (np.ceil((each - origin) / period - SLACK).astype(np.int64) for each in (starts, ends))
    enforce(int((last - first).sum()), MAX_ROWS, "periods", f'Site "{site}"', "Raise dataset.period.")
    rows = np.repeat(np.arange(len(table)), last - first)
    numbers = first[rows] + pd.Series(rows).groupby(rows).cumcount().to_numpy()
    found = table.iloc[rows].reset_index(drop=True).assign(**{TIME: origin + period * numbers})
    if MARK in found:
        found[MARK] += (numbers - first[rows]) << 32
    is_last, closing = ~found[UNIT].duplicated(keep="last").to_numpy(), ~table[UNIT].duplicated(keep="last").to_numpy()
    for event in events:
        final = table[event][closing].astype(object).to_numpy()
        spared = str(NO_EVENT) if any(isinstance(each, str) for each in final) else NO_EVENT
        brief = ends[closing] - found[TIME][is_last].to_numpy() < period / 2
        cells = np.full(len(found), spared, object)
        cells[is_last] = np.where((final == spared) & brief, np.nan, final)
        found[event] = pd.Series(cells).astype("category")
    return found


def require_no_event(site: str, table: pd.DataFrame, names: Collection[str]) -> None:
    """Read as a measurement, an event would give its hazard in one period in the place of its risk."""
    goes_on = table[UNIT].duplicated(keep="last")
    early = ~goes_on & (table[TIME] < table[TIME].max())
    for name in (each for each in names if table[each][goes_on].nunique() == 1):
        if (table[name][early].dropna() != table[name][goes_on].dropna().iloc[0]).sum() >= FEWEST_EVENTS:
            raise DataError(
                f'At site "{site}", a unit\'s rows stop once "{name}" changes, as after an event. Declare it in '
                f"dataset.types, as {{{name}: {{type: survival, event: {name}}}}}, or else with the type that it has."
            )


def filled(site: str, table: pd.DataFrame, causes: Collection[str], events: Collection[str]) -> pd.DataFrame:
    """A missing cell of a cause takes its unit's last value. An outcome that never changes counts in the last row."""
    units, found, notes = table[UNIT], {}, [*table.attrs.get(NOTES, ())]
    for name in (str(each) for each in table if each not in (*DESIGN, *events)):
        cells, is_constant = table[name].groupby(units, sort=False), name not in varying(table[[name]], units)
        if name not in causes:
            found[name] = (
                table[name].mask(units.duplicated(keep="last"))
                if is_constant and cells.count().max() > 1
                else table[name]
            )
            continue
        found[name] = cells.transform("first") if is_constant else cells.ffill()
        if not is_constant and (count := found[name].count() - table[name].count()):
            said = f'missing cells of "{name}" take their unit\'s last value, which may have gone stale.'
            notes.append(
                Finding("carried_forward", f'At site "{site}", {count:,} {said}', [name], public=f"Some {said}")
            )
    (table := table.assign(**found)).attrs[NOTES] = notes
    return table


def varying(table: pd.DataFrame, units: pd.Series) -> list[str]:
    return [str(name) for name, cells in table.items() if cells.groupby(units.to_numpy()).nunique().max() > 1]


def clock_of(table: pd.DataFrame, design: pd.DataFrame, people: People, period: float | None) -> dict[str, Any]:
    """For a summary. It counts the periods that enough people reach."""
    times, codes = np.unique(design[TIME], return_inverse=True)
    reached = int((people.in_groups(codes, len(times)) >= people.fewest).sum())
    step = period or (float(times[1] - times[0]) if len(times) > 1 else None)
    return {"start": float(times[0]), "step": step, "count": reached, "varying": varying(table, design[UNIT])}
