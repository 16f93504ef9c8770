"""Score runs against judgements and answers, and count what does not match up between them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ..corpora import Columns, Qrels, Run
from ..modeling_cocondenser.errors import InputError
from .answers import answer_accuracy
from .evaluation_inputs import (
    AnswersSource,
    CorpusSource,
    QrelsSource,
    QueriesSource,
    as_answers,
    as_documents,
    as_qrels,
    as_queries,
)
from .measures import Measure, parse_measures, search_depth, top_documents, trec_eval

logger = logging.getLogger(__name__)

DEFAULT_METRICS = ("nDCG@10", "RR@10", "R@100")
DEFAULT_ANSWER_METRICS = ("Accuracy@5", "Accuracy@20", "Accuracy@100")


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    per_query: dict[str, dict[str, float]] = field(repr=False)
    settings: dict[str, Any]
    counts: dict[str, int]  # of what did not match up between run, judgements, answers and corpus

    @property
    def queries(self) -> int:
        return len(self.per_query)

    def to_dict(self, per_query: bool = False) -> dict[str, Any]:
        summary = {"metrics": self.metrics, "queries": self.queries, "settings": self.settings, "counts": self.counts}
        return summary | ({"per_query": self.per_query} if per_query else {})


class Scorer:
    """Labels and measures, checked once before any search, that then score any number of runs alike."""

    def __init__(
        self,
        qrels: QrelsSource | None,
        metrics: str | Sequence[str] | None = None,
        *,
        answers: AnswersSource | None = None,
        answer_patterns: bool = False,
        relevance_level: int = 1,
        exclude_self: bool = False,
        columns: Columns | None = None,
    ) -> None:
        self.measures = _choose_measures(metrics, has_qrels=qrels is not None, has_answers=answers is not None)
        if not 1 <= relevance_level < 2**31:
            raise InputError(f"--relevance-level is {relevance_level}; give the lowest relevant grade, 1 or more.")
        if answer_patterns and answers is None:
            raise InputError("--answer-patterns says how to read --answers; pass them too, or leave it out.")
        self.qrels: Qrels = {} if qrels is None else as_qrels(qrels)
        self.answers = {} if answers is None else as_answers(answers, columns)
        self.queries = list(self.answers if qrels is None else self.qrels)
        if not self.queries:
            raise InputError("There are no labelled queries; pass --qrels or --answers with at least one.")
        if self.answers and self.qrels:
            _require_shared_queries(self.answers, self.qrels, "--answers")
            if unjudged := len(self.answers.keys() - self.qrels.keys()):
                logger.warning("Left out %d questions that have answers but no judgements.", unjudged)
        if self.qrels and all(max(grades.values()) < relevance_level for grades in self.qrels.values()):
            logger.warning("No judgement reaches the relevance level %d, so nothing is relevant.", relevance_level)
        self.relevance_level = relevance_level
        self.exclude_self = exclude_self
        self.answer_patterns = answer_patterns
        self.columns = columns

    @property
    def depth(self) -> int:
        return search_depth(self.measures)

    def labelled_queries(self, queries: QueriesSource) -> dict[str, str]:
        """The texts worth searching for."""
        texts = as_queries(queries, self.columns)
        _require_shared_queries(texts, self.queries, "--queries")
        if textless := [query for query in self.queries if query not in texts]:
            logger.warning("%d labelled queries have no text, such as %r.", len(textless), textless[0])
        return {query: texts[query] for query in self.queries if query in texts}

    def counted_results(self, run: Run, depth: int | None = None) -> Run:
        """The part of a run that is scored, cut to `depth` results per query if that is given."""
        counted = {query: run.get(query, {}) for query in self.queries}
        if self.exclude_self:
            for query, results in counted.items():
                if query in results:
                    counted[query] = {document: score for document, score in results.items() if document != query}
        if depth is not None:
            for query, results in counted.items():
                counted[query] = {document: results[document] for document in top_documents(results, depth)}
        return counted

    def score(self, run: Run, corpus: CorpusSource | None = None, name: str = "The run") -> Evaluation:
        counted = self.counted_results(run)
        if run:
            _require_shared_queries(run, counted, name)
        counts = {
            "queries_without_results": sum(not results for results in counted.values()),
            "unjudged_queries": len(run.keys() - counted.keys()),
        }
        self._warn_of_mismatches(name, counted, counts)
        self._warn_if_shallow(name, [run.get(query, {}) for query in self.queries])
        settings: dict[str, Any] = {"relevance_level": self.relevance_level, "exclude_self": self.exclude_self}

        per_query: dict[str, dict[str, float]] = {query: {} for query in self.queries}
        if judged := [measure for measure in self.measures if not measure.needs_answers]:
            per_query = trec_eval(counted, self.qrels, judged, self.relevance_level)
        if answered := [measure for measure in self.measures if measure.needs_answers]:
            if corpus is None:
                raise InputError("Answer accuracy reads the retrieved passages; pass them as --corpus.")
            answers = {query: self.answers.get(query, []) for query in self.queries}
            documents = as_documents(corpus, self.columns)
            hits, unmatched = answer_accuracy(counted, answers, documents, answered, self.answer_patterns)
            per_query = {query: values | hits[query] for query, values in per_query.items()}
            counts |= unmatched
            settings["answer_patterns"] = self.answer_patterns
        means = {measure.name: fmean(row[measure.name] for row in per_query.values()) for measure in self.measures}
        return Evaluation(means, per_query, settings, counts)

    def _warn_of_mismatches(self, name: str, run: Run, counts: dict[str, int]) -> None:
        if empty := counts["queries_without_results"]:
            example = next(query for query, results in run.items() if not results)
            logger.warning(
                "%s has no results for %d of %d queries, such as %r; they count as zero.",
                name,
                empty,
                len(run),
                example,
            )
        if counts["unjudged_queries"]:
            logger.info("%s has %d queries without labels; they are left out.", name, counts["unjudged_queries"])
        searched = [query for query in self.qrels if run[query]]
        if searched and all(run[query].keys().isdisjoint(self.qrels[query].keys()) for query in searched):
            logger.warning(
                "%s has no judged document. Do the ids match? It has %r, the judgements have %r.",
                name,
                next(iter(run[searched[0]])),
                next(iter(self.qrels[searched[0]])),
            )
        # Unrelated queries and documents often share a number, so only a habit of coming first is suspect.
        first = sum(
            query in results and query not in self.qrels.get(query, ()) and top_documents(results, 1) == [query]
            for query, results in run.items()
        )
        if first > len(run) / 2:
            logger.warning("%d queries rank their own id first; if they are documents too, use --exclude-self.", first)

    def _warn_if_shallow(self, name: str, rankings: Sequence[dict[str, float]]) -> None:
        longest = max(rankings, key=len)
        deeper = [measure.name for measure in self.measures if (measure.cutoff or 0) > len(longest)]
        at_limit = [results for results in rankings if len(results) == len(longest)]
        # Rankings that all hold the same documents have exhausted a small corpus, and were not cut.
        if deeper and len(at_limit) > len(rankings) / 2 and any(other.keys() != longest.keys() for other in at_limit):
            logger.warning("%s stops at rank %d, so a deeper search may raise %s.", name, len(longest), deeper[0])


def _choose_measures(metrics: str | Sequence[str] | None, has_qrels: bool, has_answers: bool) -> list[Measure]:
    if not has_qrels and not has_answers:
        raise InputError("There is nothing to score against; pass --qrels, or --answers with --corpus.")
    if metrics is None:
        metrics = (DEFAULT_METRICS if has_qrels else ()) + (DEFAULT_ANSWER_METRICS if has_answers else ())
    measures = parse_measures(metrics)
    for measure in measures:
        if measure.needs_answers and not has_answers:
            raise InputError(f"{measure.name} needs `evaluate --answers --corpus`; with judgements use Success@k.")
        if not measure.needs_answers and not has_qrels:
            raise InputError(f"{measure.name} needs --qrels; with --answers alone use Accuracy@k.")
    if has_answers and not any(measure.needs_answers for measure in measures):
        raise InputError("No measure uses --answers; add one such as Accuracy@20 to --metrics.")
    return measures


def _require_shared_queries(given: Iterable[str], labelled: Iterable[str], what: str) -> None:
    if set(given).isdisjoint(labelled):
        raise InputError(
            f"{what} has none of the labelled queries: its ids look like {next(iter(given), None)!r}, theirs like "
            f"{next(iter(labelled))!r}. Check that the files belong to the same collection and split."
        )
