"""The largest input that is accepted."""

from fedcm_lightning.errors import DataError

MAX_ROWS = 20_000_000  # per table
MAX_COLUMNS = 10_000  # per table
MAX_LEVELS = 4_096  # per column
MAX_SITES = 5_000
MAX_UNPACKED = 4_000_000_000  # bytes in a compressed file
MAX_WIDTH, MAX_NUMBERS = 8_192, 500_000_000  # in a vector, and in all of a site's vectors of one column
MAX_CODES = 100_000  # that enough people have
MAX_PERIODS = 500  # of a unit in a long table
MAX_PIXELS = 40_000_000  # per picture


def enforce(count: int, limit: int, things: str, where: str, advice: str) -> None:
    """Refuse more than `limit` of `things`."""
    if count > limit:
        raise DataError(f"{where} has {count:,} {things}; the limit is {limit:,}. {advice}")


def enforce_size(where: str, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table that is too long or too wide."""
    enforce(rows, MAX_ROWS, "rows", where, "Use a random sample of them.")
    enforce(columns, MAX_COLUMNS, "columns", where, "Keep only those that the study needs.")


def enforce_sites(where: str, sites: int) -> None:
    """Refuse a study with too many sites."""
    enforce(sites, MAX_SITES, "sites", where, "Group them into fewer.")
