"""The flags that say how a table is laid out, for the commands that read one."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..corpora import Columns

_ROLES = {
    "id": "the documents' ids",
    "title": "the documents' titles",
    "text": "the documents' texts",
    "query": "the queries (of TREC topics: title, desc or narr)",
    "query-id": "the queries' ids",
    "answers": "the answer strings",
}
_TRAINING_ROLES = {"positive": "the relevant passages", "negative": "the hard negatives"}


def add_column_options(parser: argparse.ArgumentParser, training: bool = False) -> None:
    group = parser.add_argument_group("input files", "Usual column names are recognised without these.")
    for role, contents in (_ROLES | _TRAINING_ROLES if training else _ROLES).items():
        group.add_argument(f"--{role}-column", metavar="NAME", help=f"the column that holds {contents}")
    group.add_argument("--titles-file", metavar="PATH", help="ids and titles, in the order of the corpus")
    group.add_argument("--quoting", choices=["csv", "none"], help="whether a table's quotes are CSV quoting or text")
    group.add_argument(
        "--group-by-title",
        action=argparse.BooleanOptionalAction,
        help="pre-train on consecutive passages of one title as one document (default: in DPR's layout only)",
    )


def columns_from(arguments: argparse.Namespace) -> Columns:
    from ..corpora.columns import FLAGGED_ROLES, Columns

    given = vars(arguments)
    names = (field.name for field in fields(Columns))
    return Columns(**{name: given.get(f"{name}_column" if name in FLAGGED_ROLES else name) for name in names})
