"""The names of the measures, and their per-query values from trec_eval's own code."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from ..corpora import Qrels, Run
from ..modeling_cocondenser.errors import InputError

ANSWER_ACCURACY = "accuracy"
TREC_DEPTH = 1000
# Each family's name in trec_eval, without a cut-off and with one. None where that form does not exist.
_FAMILIES = {
    "ndcg": ("ndcg", "ndcg_cut_{}"),
    "rr": ("recip_rank", "recip_rank"),
    "r": (None, "recall_{}"),
    "p": (None, "P_{}"),
    "map": ("map", "map_cut_{}"),
    "success": (None, "success_{}"),
    "rprec": ("Rprec", None),
    "bpref": ("bpref", None),
    ANSWER_ACCURACY: (None, ANSWER_ACCURACY),
}
_ALIASES = {"mrr": "rr", "recall": "r", "precision": "p", "ap": "map"}
_OFFERED = "nDCG[@k], RR[@k], MAP[@k], R@k, P@k, Success@k, Rprec, Bpref and Accuracy@k, with k from 1"


@dataclass(frozen=True)
class Measure:
    name: str  # as the user spelt it, so that results are found under the key that was asked for
    code: str
    cutoff: int | None

    @property
    def needs_answers(self) -> bool:
        return self.code == ANSWER_ACCURACY


def parse_measures(names: str | Iterable[str]) -> list[Measure]:
    """Read names such as `nDCG@10`, given one by one or separated by commas."""
    listed = (name.strip() for name in (names.split(",") if isinstance(names, str) else names))
    measures = [_parse_measure(name) for name in dict.fromkeys(listed) if name]
    if not measures:
        raise InputError(f"--metrics is empty; choose from {_OFFERED}.")
    return measures


def _parse_measure(name: str) -> Measure:
    if match := re.fullmatch(r"([a-z]+)(?:@([1-9][0-9]{0,8}))?", name.lower()):
        family, cutoff = match[1], int(match[2]) if match[2] else None
        whole, cut = _FAMILIES.get(_ALIASES.get(family, family), (None, None))
        if code := cut if cutoff else whole:
            return Measure(name, code.format(cutoff), cutoff)
    raise InputError(f"{name!r} is not a measure; --metrics takes {_OFFERED}.")


def deepest_cutoff(measures: Sequence[Measure]) -> int | None:
    """How many results per query the measures read; None if one reads them all."""
    cutoffs = [measure.cutoff for measure in measures if measure.cutoff]
    return max(cutoffs) if len(cutoffs) == len(measures) else None


def search_depth(measures: Sequence[Measure]) -> int:
    """How many results per query a search must return. Measures without a cut-off get TREC's usual depth."""
    return max(measure.cutoff or TREC_DEPTH for measure in measures)


def top_documents(results: Mapping[str, float], depth: int | None) -> list[str]:
    """The best `depth` ids in trec_eval's order: by score in single precision, ties by descending id."""
    with np.errstate(over="ignore"):
        scores = np.fromiter(results.values(), np.float32, len(results))
    ids: Iterable[str] = results
    if depth is not None and depth < len(scores):
        contends = scores >= np.partition(scores, -depth)[-depth]
        ids, scores = compress(ids, contends.tolist()), scores[contends]
    return [document for _, document in sorted(zip(scores.tolist(), ids, strict=True), reverse=True)[:depth]]


def trec_eval(
    run: Run, qrels: Qrels, measures: Sequence[Measure], relevance_level: int = 1
) -> dict[str, dict[str, float]]:
    """`{query: {measure: value}}` for every judged query; one without results scores zero, as under `trec_eval -c`."""
    import pytrec_eval

    for query, grades in qrels.items():
        _check_ids(query, grades)
    # pytrec_eval crashes the process on a query with no results or only negative grades. Both score zero anyway.
    scorable = {query: grades for query, grades in qrels.items() if run.get(query) and max(grades.values()) > 0}
    evaluator = pytrec_eval.RelevanceEvaluator(scorable, {measure.code for measure in measures}, relevance_level)
    depth = deepest_cutoff(measures)
    per_query = {query: {measure.name: 0.0 for measure in measures} for query in qrels}
    for query in scorable:
        results = run[query]
        if depth is not None:
            results = {document: results[document] for document in top_documents(results, depth)}
        _check_ids(query, results)
        values = evaluator.evaluate({query: results})[query]
        per_query[query] = {measure.name: _within_cutoff(measure, values[measure.code]) for measure in measures}
    return per_query


def _within_cutoff(measure: Measure, value: float) -> float:
    """trec_eval's reciprocal rank takes no cut-off, but its value gives the rank away."""
    too_deep = measure.code == "recip_rank" and measure.cutoff and value and round(1 / value) > measure.cutoff
    return 0.0 if too_deep else value


def _check_ids(query: str, documents: Iterable[str]) -> None:
    """trec_eval reads ids as C strings, and crashes on those that cannot be written as one."""
    if re.search("[\0\ud800-\udfff]", query + "".join(documents)):
        raise InputError(f"An id under query {query!r} holds a NUL or broken Unicode; remove it from the id.")
