"""The SQL expressions of a protocol. They are data: sqlglot parses them, and DuckDB runs what a list admits."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.labels import level_key, name_key, text_column

if TYPE_CHECKING:  # both libraries are slow to import
    from sqlglot import exp

LONGEST = 4000  # characters
FUNCTIONS = (
    *("Abs", "Ceil", "Exp", "Floor", "Greatest", "Least", "Ln", "Log", "Pow", "Round", "Sign", "Sqrt"),
    *("Coalesce", "Nullif", "Length", "Left", "Lower", "Substring", "Trim", "Upper"),
    *("Cast", "DateDiff", "Day", "Extract", "Month", "Year"),
)
_SYNTAX = (
    *("Column", "Identifier", "Literal", "Boolean", "Null", "Paren", "Case", "If", "Interval", "Var", "DataType"),
    *("And", "Or", "Not", "EQ", "NEQ", "GT", "GTE", "LT", "LTE", "Is", "In", "Between", "Like", "ILike"),
    *("Neg", "Add", "Sub", "Mul", "Div", "IntDiv", "Mod"),
)
_ON_TEXT = ("Like", "ILike", "Length", "Left", "Lower", "Substring", "Trim", "Upper")
_SEALED = {"enable_external_access": False, "autoload_known_extensions": False, "threads": 1}


@cache
def parsed(text: str, key: str) -> "exp.Expr":
    """`key` is the setting that holds it."""
    import sqlglot
    from sqlglot import exp

    if len(text) > LONGEST:
        raise ConfigError(f"{key} is longer than the limit of {LONGEST:,} characters.")
    try:
        tree, *others = sqlglot.parse(text, "duckdb")
    except (sqlglot.errors.SqlglotError, RecursionError) as error:
        reason = faults[0]["description"] if (faults := getattr(error, "errors", ())) else "a quote is left open"
        raise ConfigError(f'{key}: "{text}" is no SQL expression: {reason}.') from error
    if tree is None or others:
        raise ConfigError(f'{key}: "{text}" must be one expression.')
    for node in tree.walk():
        is_qualified = isinstance(node, exp.Column) and node.table
        is_list = not isinstance(node, exp.In) or node.expressions
        if type(node).__name__ not in (*FUNCTIONS, *_SYNTAX) or is_qualified or not is_list:
            raise ConfigError(
                f'{key} may not hold "{node.sql("duckdb")[:60]}". It takes one row\'s own columns, arithmetic, '
                f"comparisons, CASE and these functions: {', '.join(FUNCTIONS).lower()}."
            )
    return tree


def columns_of(tree: "exp.Expr") -> list[str]:
    from sqlglot import exp

    return [*dict.fromkeys(each.name for each in tree.find_all(exp.Column, bfs=False))]


def readings_of(tree: "exp.Expr") -> list[tuple[str, bool]]:
    """Each use of a column, and whether that is as text, in which the code 041.0 isn't the number 41."""
    from sqlglot import exp

    return [(each.name, _is_text(each)) for each in tree.find_all(exp.Column)]


def _is_text(column: "exp.Expr") -> bool:
    from sqlglot import exp

    if isinstance(parent := column.parent, exp.Cast):
        return parent.to.is_type(*exp.DataType.TEXT_TYPES)
    if isinstance(parent, exp.EQ | exp.NEQ | exp.In):  # with a number in quotes
        quoted = (each.name for each in parent.iter_expressions() if isinstance(each, exp.Literal) and each.is_string)
        return any(each[:1].isdecimal() and not isinstance(level_key(each), str) for each in quoted)
    return type(parent).__name__ in _ON_TEXT and column.arg_key == "this"


def conjuncts(tree: "exp.Expr") -> list["exp.Expr"]:
    """The parts that AND joins."""
    from sqlglot import exp

    return [*tree.flatten()] if isinstance(tree, exp.And) else [tree]


def evaluated(tree: "exp.Expr", columns: Mapping[str, pd.Series], rows: int, where: str) -> pd.Series:
    """For each row, and missing where it has no finite value. Labels compare without regard to letter case."""
    import duckdb
    import pyarrow
    from sqlglot import exp

    known, own = {name_key(name): cells for name, cells in columns.items()}, dict[str, object]()
    renamed = exp.paren(tree)
    for node in [*renamed.find_all(exp.Column)]:
        text = known.get(name_key(text_column(node.name))) if _is_text(node) else None
        if text is not None and isinstance(node.parent, exp.EQ | exp.NEQ | exp.In):  # some files save 1 as 1.0
            text = text.str.removesuffix(".0")
            for each in (each for each in node.parent.iter_expressions() if each.is_string):
                each.set("this", each.name.removesuffix(".0"))
        own[place := f"c{len(own)}"] = _as_arrow(known[name_key(node.name)] if text is None else text)
        node.replace(exp.column(place))
    try:
        with duckdb.connect(config=_SEALED | {"default_collation": "nocase"}) as connection:
            connection.register("cells", pyarrow.table({"row": np.arange(rows), **own}))
            found = connection.sql(
                f"SELECT TRY({renamed.sql('duckdb', comments=False)}) AS value FROM cells ORDER BY row"
            ).df()["value"]
    except duckdb.Error as error:
        reason = str(error).partition(": ")[2].splitlines()[0].partition(". ")[0]
        raise DataError(f"{where} doesn't fit the types of its columns: {reason}.") from error
    if found.dtype.kind == "m":
        return found / pd.Timedelta(days=1)
    return found.astype(float).replace([np.inf, -np.inf], np.nan) if found.dtype.kind in "fiu" else found


def _as_arrow(cells: pd.Series) -> object:
    """Dates are typed as such, so that their difference is a number of days. So is a duration."""
    import pyarrow

    present = cells.dropna()
    if cells.dtype.kind == "M" and (present == present.dt.normalize()).all():
        return pyarrow.array(cells).cast(pyarrow.date32())
    if cells.dtype.kind == "m":
        return pyarrow.array(cells / pd.Timedelta(days=1))
    return pyarrow.array(cells.astype(object) if cells.dtype == "category" else cells, from_pandas=True)
