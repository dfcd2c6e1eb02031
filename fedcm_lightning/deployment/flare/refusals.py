"""How a site says no to the coordinator's FLARE."""

import logging
from typing import Self


class RefusedError(Exception):
    @classmethod
    def unlisted(cls, what: str, value: object) -> Self:
        """The sender chose `value`, so it is escaped and cut short: it can't forge a line of the log."""
        return cls(f"{what} {value!r:.200} is not in allow_list")


def note(refusal: RefusedError) -> None:
    """Into the site's console log."""
    logging.getLogger(__name__).warning("Refused: %s", refusal)
