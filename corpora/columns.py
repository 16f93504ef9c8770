"""Which column plays which role: the user's choices, and how usual names are recognised."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ..modeling_cocondenser.errors import InputError
from .values import list_some


@dataclass(frozen=True)
class Columns:
    """Names of columns that are not recognised by themselves, and other hints on a file's layout."""

    id: str | None = None
    title: str | None = None
    text: str | None = None
    query: str | None = None
    query_id: str | None = None
    answers: str | None = None
    positive: str | None = None
    negative: str | None = None
    titles_file: str | None = None
    """A file of `id<TAB>title` lines in the corpus's order, such as RocketQA's `para.title.txt`."""
    quoting: Literal["csv", "none"] | None = None
    """Whether quotes in a corpus, query or training table are CSV quoting or text. By default its start decides."""
    group_by_title: bool | None = None
    """Whether pre-training joins consecutive passages of one title. By default only in DPR's layout."""


MAX_NAME_CHARACTERS = 200

_PUNCTUATION = re.compile(r"[\W_]+")
FLAGGED_ROLES = ("id", "title", "text", "query", "query_id", "answers", "positive", "negative")


def _flag(role: str) -> str:
    return f"--{role.replace('_', '-')}-column"


def plain_name(name: object) -> str:
    """`Doc ID`, `doc_id` and `docid` are one name."""
    return _PUNCTUATION.sub("", str(name)[:MAX_NAME_CHARACTERS]).casefold()


@dataclass(frozen=True)
class Layout:
    """What a reader looks for in a table."""

    contents: str
    """What the rows are, for messages."""
    usual_names: Mapping[str, str]
    """Role -> its usual plain names, separated by spaces, the preferred first."""
    required: tuple[tuple[str, ...], ...]
    """One role of each group must be present."""
    roles_without_header: Callable[[list[list[str]]], Sequence[str] | None]
    """The role of each column, given the first rows of a file with no header. None if they fit no known file."""
    tuple_roles: tuple[tuple[str, ...], ...]
    """The roles of a plain tuple's items, for each length."""
    collection_part: str | None = None
    """What to read when the source is a whole collection."""
    bare_role: str | None = None
    """The role of a row that is only a string."""
    numbered_names: str | None = None
    """A pattern for columns such as `negative_1`. Each becomes a role under its plain name."""
    is_trec: bool = False
    """Blanks may separate the fields, and `#` starts a comment line."""
    named: Mapping[str, str] = field(default_factory=dict)
    quoting: str | None = None

    def with_columns(self, columns: Columns | None) -> Layout:
        if columns is None:
            return self
        named = {role: name for role in FLAGGED_ROLES if role in self.usual_names and (name := getattr(columns, role))}
        return replace(self, named=named, quoting=columns.quoting)

    def preferring(self, **names: str | None) -> Layout:
        """Try these names first, without insisting on them: a flag meant for the corpus may fit its queries too."""
        preferred = {role: f"{plain_name(name)} {self.usual_names[role]}" for role, name in names.items() if name}
        return replace(self, usual_names={**self.usual_names, **preferred})

    def match(self, names: Iterable[str]) -> dict[str, str]:
        """Role -> column, for the roles that are present."""
        free: dict[str, list[str]] = {}
        for name in names:
            free.setdefault(plain_name(name), []).append(name)
        found = {}
        for role in sorted(self.usual_names, key=lambda role: role not in self.named):
            wanted = [plain_name(self.named[role])] if role in self.named else self.usual_names[role].split()
            if candidates := next((free[name] for name in wanted if free.get(name)), None):
                found[role] = self.named[role] if self.named.get(role) in candidates else candidates[0]
                candidates.remove(found[role])
        if self.numbered_names:
            found |= {name: left[0] for name, left in free.items() if left and re.fullmatch(self.numbered_names, name)}
        return found

    def is_complete(self, found: Mapping[str, object]) -> bool:
        return all(any(role in found for role in group) for group in self.required)

    def resolve(self, names: Sequence[str], where: str, *, is_first_row: bool = True) -> dict[str, str]:
        """Like `match`, but a missing column is an error. Later rows may leave out an optional one."""
        found = self.match(names)
        present = f"The columns are {list_some(names, 30)}." if names else "The record is empty."
        for role, name in self.named.items():
            if is_first_row and role not in found:
                raise InputError(f"{where}: there is no column {name!r}, which {_flag(role)} names. {present}")
        for group in self.required:
            if not any(role in found for role in group):
                role = group[0]
                usual = self.usual_names[role].split()[0]
                remedy = f"Name it with {_flag(role)}." if not self.is_trec else f"Call it {usual!r}."
                raise InputError(f"{where}: found no {role.replace('_', ' ')} column. {present} {remedy}")
        for name in found.values():
            if names.count(name) > 1:
                raise InputError(f"{where}: two columns are called {name!r}. Rename or remove one.")
        return found
