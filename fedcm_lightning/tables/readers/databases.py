"""The rows that a site's own query gives, from a DuckDB file or a PostgreSQL server. Both are opened read-only."""

from decimal import Decimal
from pathlib import Path

import pandas as pd

from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.tables.limits import MAX_ROWS

DUCKDB = (".duckdb", ".ddb")
_SERVERS = ("postgresql://", "postgres://")


def is_server(database: str) -> bool:
    return database.startswith(_SERVERS)


def read_database(database: str, query: str | None) -> pd.DataFrame:
    """`query` is a SELECT, or the path of a .sql file. No message repeats an address, which may hold a password."""
    where = "The PostgreSQL database" if is_server(database) else Path(database).name
    if not query:
        raise ConfigError(
            f"{where} needs dataset.query: the SELECT that gives its table, or a .sql file that holds it."
        )
    if query.lower().endswith(".sql"):
        try:
            query = Path(query).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"dataset.query: {query} can't be read: {error}.") from error
    frame = (_from_postgres if is_server(database) else _from_duckdb)(database, query, where)
    decimals = (name for name, cells in frame.items() if isinstance(next(iter(cells.dropna()), None), Decimal))
    return frame.astype(dict.fromkeys(decimals, float))


def _from_duckdb(path: str, query: str, where: str) -> pd.DataFrame:
    import duckdb  # slow to import

    try:
        with duckdb.connect(path, read_only=True, config={"enable_external_access": False}) as connection:
            if (found := connection.sql(query)) is None:
                raise ConfigError("dataset.query gives no rows. It must end in a SELECT.")
            return found.limit(MAX_ROWS + 1).df()
    except duckdb.Error as error:
        raise DataError(f"{where} can't answer dataset.query: {str(error).splitlines()[0]}") from error


def _from_postgres(address: str, query: str, where: str) -> pd.DataFrame:
    try:
        import psycopg
    except ImportError as error:
        raise ConfigError("PostgreSQL needs the extra `postgres`: pip install '.[postgres]'.") from error
    try:
        with psycopg.connect(address, connect_timeout=30) as connection:
            connection.read_only = True
            with connection.cursor("rows") as cursor:  # a named cursor takes one SELECT, and nothing else
                rows = cursor.execute(query.strip().removesuffix(";").encode()).fetchmany(MAX_ROWS + 1)
                return pd.DataFrame(rows, columns=[each.name for each in cursor.description or ()])
    except psycopg.Error as error:
        reason = str(error).splitlines()[0].replace(address, "its address")
        raise DataError(f"{where} can't answer dataset.query: {reason}") from None
