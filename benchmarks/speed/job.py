"""What a contender is given: a model, a collection of just the right size, and its turns."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Turns = Iterable[bool]
"""A contender does its work once for each item, which is True for the warm-up."""


@dataclass
class Job:
    model: str
    folder: str  # a BEIR collection, with `train.jsonl` and `run.trec` beside it
    device: str = "cpu"
    options: dict[str, Any] = field(default_factory=dict)

    def path(self, name: str) -> str:
        return str(Path(self.folder, name))

    def records(self, name: str) -> list[dict[str, Any]]:
        return list(map(json.loads, Path(self.folder, name).read_text().splitlines()))

    def texts(self, name: str) -> list[str]:
        return [record["text"] for record in self.records(f"{name}.jsonl")]

    def pairs(self) -> list[tuple[str, str]]:
        """Every query with every document."""
        passages = self.texts("corpus")
        return [(query, passage) for query in self.texts("queries") for passage in passages]


def shares(turns: Turns, items: list[Any]) -> Iterator[list[Any]]:
    """The items for each turn. An eighth of them is enough to warm up."""
    return (items[: max(2, len(items) // 8)] if warms_up else items for warms_up in turns)
