"""A warning, with what it is about. To a user it is its text."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from fedcm_lightning.errors import some

FEW_SITES, MOST_JOINED = 3, 10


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


def joined(findings: Iterable[Finding]) -> list[Finding]:
    """One for those that are about the same column and sites, and end with the same advice.

    >>> joined(Finding("odd", f'"x" is {n} at "{site}". Mend it.', ["x"]) for n, site in enumerate("ab"))
    ['"x" is 0 at "a"; is 1 at "b". Mend it.']
    """
    groups: dict[tuple[Any, ...], list[Finding]] = {}
    for each in findings:
        said, _, advice = each.rpartition(". ")
        alike = said and len(each.variables) == 1 and each.public is None
        groups.setdefault((each.code, each.variables, each.sites, advice if alike else each), []).append(each)

    def join(first: Finding, *others: Finding) -> Finding:
        (said, _, advice), more = first.rpartition(". "), len(others[MOST_JOINED - 1 :])
        rest = (each.rpartition(". ")[0].removeprefix(f'"{first.variables[0]}" ') for each in others[: MOST_JOINED - 1])
        text = "; ".join([said, *rest, *[f"and {more} more like these"] * bool(more)])
        return Finding(first.code, f"{text}. {advice}", first.variables, first.sites)

    return [join(*each) if each[1:] else each[0] for each in groups.values()]


def abridged(findings: Iterable[Finding]) -> list[Finding]:
    """For display: where many sites each have a warning of one kind about one thing, the first stands for them all.

    >>> abridged(Finding("odd", f"At {site}.", sites=[site]) for site in "abcd")
    ['At a. There are warnings like this for "b", "c", "d" too.']
    """
    groups: dict[object, list[Finding]] = {}
    for each in findings:
        groups.setdefault((each.code, each.variables) if len(each.sites) == 1 else each, []).append(each)
    found = []
    for first, *others in groups.values():
        sites = [*dict.fromkeys(site for each in (first, *others) for site in each.sites)]
        more = f" There are warnings like this for {some(sites[1:])} too."
        public = first.public and first.public + more
        one = Finding(first.code, first + more, first.variables, sites, public)
        found += [one] if others and len(sites) > FEW_SITES else [first, *others]
    return found
