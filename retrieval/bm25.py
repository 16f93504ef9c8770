"""BM25, the lexical baseline, with terms chosen by each word's script so that it needs no language setting."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain, count, filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..corpora import Document, Run
from ..modeling_cocondenser.errors import InputError
from .ranking import Ranking, check_top_k, to_run

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: no spaces mark their terms, so character pairs stand in.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
UNSPACED_RUN = re.compile(f"[{UNSPACED}]+")
# `\w` alone would break words at Hebrew, Arabic and Indic vowel marks.
WORD = re.compile("[\\w\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0970-\u0dff]{2,}")
ASCII_WORDS = {code: chr(code).lower() if re.match(r"\w", chr(code)) else " " for code in range(128)}
CYRILLIC = re.compile("[\u0400-\u04ff]")


class Analyzer:
    """Turns text into terms: Russian stems for Cyrillic, character pairs for Chinese, English stems otherwise."""

    def __init__(self) -> None:
        from bm25s.stopwords import STOPWORDS_EN, STOPWORDS_RUSSIAN
        from Stemmer import Stemmer

        self._english, self._russian = Stemmer("english", 0), Stemmer("russian", 0)
        self._dropped = frozenset((*STOPWORDS_EN, *STOPWORDS_RUSSIAN, *map(chr, range(128))))

    def words(self, text: str) -> Iterator[str]:
        if text.isascii():  # the same words, several times as fast
            return filterfalse(self._dropped.__contains__, text.translate(ASCII_WORDS).split())
        text = unicodedata.normalize("NFKC", text).lower()
        runs = UNSPACED_RUN.findall(text)
        pairs = (run[start : start + 2] for run in runs for start in range(max(len(run) - 1, 1)))
        words = WORD.findall(UNSPACED_RUN.sub(" ", text) if runs else text)
        return chain(pairs, filterfalse(self._dropped.__contains__, words))

    def stem(self, word: str) -> str:
        return (self._russian if CYRILLIC.search(word) else self._english).stemWord(word)

    def terms(self, text: str) -> Iterator[str]:
        return map(self.stem, self.words(text))


class TermIndex:
    """Lucene's BM25 (k1 1.5, b 0.75) over titles and texts. Documents are known by the order they were added in."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self._analyzer = Analyzer()
        self._vocabulary: dict[str, int] = defaultdict(count().__next__)
        self._term_ids: list[array[int]] = []
        vocabulary, stem = self._vocabulary, self._analyzer.stem
        self._term_id = lru_cache(1 << 18)(lambda word: vocabulary[stem(word)])
        for document in documents:
            self.add(document)

    def add(self, document: Document) -> None:
        """All documents must be added before the first search."""
        words = self._analyzer.words(f"{document.title} {document.text}")
        self._term_ids.append(array("i", list(map(self._term_id, words))))

    @cached_property
    def _scorer(self) -> Any:
        import bm25s

        scorer, term_ids = bm25s.BM25(), self._term_ids
        del self._term_ids
        tokenized = bm25s.tokenization.Tokenized(term_ids, dict(self._vocabulary))
        scorer.index(tokenized, create_empty_token=False, show_progress=False)
        return scorer

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        if self._vocabulary:
            self._scorer.save(folder, show_progress=False)

    @staticmethod
    def load(folder: Path) -> TermIndex:
        """The scores stay on disk, and only the vocabulary is read."""
        import bm25s

        index = TermIndex()
        try:
            if any(folder.iterdir()):
                index._scorer = bm25s.BM25.load(folder, mmap=True)
                index._vocabulary = index._scorer.vocab_dict
        except (FileNotFoundError, ValueError, EOFError):
            raise InputError(f"{folder} is missing or damaged. Copy the index again, or build a new one.") from None
        return index

    def rank(self, query: str, top_k: int) -> Ranking:
        """The best documents, best first. Those that share no term with the query are left out."""
        term_ids = [self._vocabulary[term] for term in self._analyzer.terms(query) if term in self._vocabulary]
        if not term_ids:
            return {}
        scores = self._scorer.get_scores_from_ids(term_ids)
        rows = np.flatnonzero(scores > 0)
        if len(rows) > top_k:
            rows = rows[scores[rows] >= np.partition(scores[rows], -top_k)[-top_k]]
        rows = rows[np.argsort(-scores[rows], kind="stable")[:top_k]]
        return dict(zip(rows.tolist(), scores[rows].tolist(), strict=True))


class BM25(TermIndex):
    """BM25 over documents known by their ids, held in memory."""

    def __init__(self, documents: Iterable[Document]) -> None:
        self.ids: list[str] = []
        super().__init__(documents)

    def add(self, document: Document) -> None:
        self.ids.append(document.id)
        super().add(document)

    def search(self, queries: Mapping[str, str], top_k: int, *, progress: bool = False) -> Run:
        """Each query's best documents, best first. Documents that share no term with it are left out."""
        check_top_k(top_k)
        pending = tqdm(queries.values(), "Searching", unit=" queries", disable=not progress)
        return to_run(queries, (self.rank(text, top_k) for text in pending), self.ids.__getitem__)
