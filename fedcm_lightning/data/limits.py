"""The largest input that is accepted."""

from fedcm_lightning.errors import DataError

MAX_ROWS = 20_000_000  # per table
MAX_COLUMNS = 5_000  # used by one study
MAX_LEVELS = 4_096  # per column
MAX_SITES = 5_000


def enforce(count: int, limit: int, things: str, where: str, advice: str) -> None:
    """Refuse more than `limit` of `things`."""
    if count > limit:
        raise DataError(f"{where} has {count:,} {things}; the limit is {limit:,}. {advice}")
