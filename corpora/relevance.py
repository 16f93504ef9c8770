"""Which passages must never serve as a query's negatives."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

import regex

from .records import Document, TrainingExample
from .sampling import content_key

TOKEN = regex.compile(r"[\p{L}\p{N}\p{M}]+|[^\p{Z}\p{C}]")
# DPR's tokens would make a whole Chinese or Japanese clause one word, in which no answer is ever found.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")


def spaced_tokens(text: str) -> str:
    """DPR's tokens with a space around each, so that a substring is a run of whole tokens."""
    return f" {' '.join(TOKEN.findall(unicodedata.normalize('NFD', text))).lower()} "


@lru_cache(maxsize=2**14)
def _searchable(text: str) -> str:
    return spaced_tokens(_UNSPACED.sub(r" \g<0> ", text))


@lru_cache(maxsize=2**14)
def passage_key(passage: Document) -> int:
    """Equal for texts that differ at most in case and spacing, whatever their ids."""
    return content_key(" ".join((passage.text or passage.title).lower().split()).encode())


class Relevance:
    """For each query text, what all of its rows say: its positives, their copies, and its answers."""

    def __init__(self, examples: Iterable[TrainingExample]) -> None:
        self.ids: dict[str, set[str]] = defaultdict(set)
        self.keys: dict[str, set[int]] = defaultdict(set)
        self.answers: dict[str, set[str]] = {}
        for example in examples:
            self.ids[example.query].update(passage.id for passage in example.positives)
            self.keys[example.query].update(map(passage_key, example.positives))
            if answers := {_searchable(answer) for answer in example.answers if TOKEN.search(answer)}:
                self.answers.setdefault(example.query, set()).update(answers)

    def holds_answer(self, query: str, passage: Document) -> bool:
        return any(answer in _searchable(passage.text) for answer in self.answers.get(query, ()))

    def is_match(self, query: str, passage: Document) -> bool:
        return passage_key(passage) in self.keys[query] or self.holds_answer(query, passage)
