"""A warning, with what it is about. To a user it is its text."""

from collections.abc import Iterable, Mapping
from typing import Any, Self


class Finding(str):
    """A reason to doubt an answer.

    Attributes:
        code: Its kind, which doesn't change with the wording.
        variables: The nodes or columns that it is about; none if it bears on all.
        sites: The single sites that it tells something of.
        public: What may leave the site in its place, if its text rests on cells that no gate has passed. Where
            this is empty, nothing may.

    >>> found = Finding("reading", '"<5" is taken as 2.5.', ["dose"], public="A cell was read by a rule.")
    >>> "2.5" in found, found.released(), found.released().variables
    (True, 'A cell was read by a rule.', ('dose',))
    """

    code: str
    variables: tuple[str, ...]
    sites: tuple[str, ...]
    public: str | None

    def __new__(
        cls, code: str, text: str, variables: Iterable[str] = (), sites: Iterable[str] = (), public: str | None = None
    ) -> Self:
        found = super().__new__(cls, text)
        found.code, found.variables, found.sites, found.public = code, tuple(variables), tuple(sites), public
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Finding, (self.code, str(self), self.variables, self.sites, self.public)

    def released(self) -> "Finding":
        """As it may stand in a report, a tracker or a manifest."""
        return self if self.public is None else Finding(self.code, self.public, self.variables, self.sites)

    def at(self, site: str) -> "Finding":
        return Finding(self.code, self, self.variables, [site], self.public)

    def to_dict(self) -> dict[str, Any]:
        about = {"variables": [*self.variables], "sites": [*self.sites]}
        return {"code": self.code, "text": str(self), **about, "public": self.public}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Finding":
        return cls(**saved)


def released(findings: Iterable[Finding]) -> list[Finding]:
    return list(dict.fromkeys(each.released() for each in findings if each.public != ""))
