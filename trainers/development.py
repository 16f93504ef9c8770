"""Measuring a model on judged queries during and after training, on all processes together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object

from ..corpora import Document, Qrels, Run
from ..retrieval.measures import parse_measures, search_depth, trec_eval
from ..retrieval.one_shot import retrieve
from ..retrieval.processes import process_state
from ..retrieval.reranking import score_candidates


def search_together(model: Any, documents: Sequence[Document], queries: Mapping[str, str], depth: int) -> Run:
    """Each process searches a share of the documents. A query gets `depth` hits from each."""
    state = process_state()
    share = documents[state.process_index :: state.num_processes]
    run: Run = {query: {} for query in queries}
    for part in gather_object([retrieve(model, share, queries, depth, progress=False).run if share else {}]):
        for query, results in part.items():
            run[query] |= results
    return run


@dataclass
class Development:
    """Queries with judgements, and a first stage's hits. The first of `metrics` decides which model is best."""

    queries: dict[str, str]
    qrels: Qrels
    documents: dict[str, Document]
    candidates: dict[str, list[str]]  # best first
    reranks: bool  # whether a model reorders the candidates, or searches all the documents
    metrics: Sequence[str] = ("nDCG@10", "RR@10")
    note: str = ""

    def measure(self, model: Any) -> dict[str, float]:
        with torch.autocast(model.device.type, enabled=False):
            if self.reranks:
                return self._score(score_candidates(model, self.candidates, self.documents, self.queries))
            depth = search_depth(parse_measures(self.metrics))
            return self._score(search_together(model, list(self.documents.values()), self.queries, depth))

    def first_stage(self) -> dict[str, float]:
        ranked = self.candidates.items()
        return self._score({query: {id_: -float(rank) for rank, id_ in enumerate(ids)} for query, ids in ranked})

    def cost(self, model: Any) -> int:
        """The passages that one measurement encodes."""
        return len(self.documents) if model.is_bi_encoder else sum(map(len, self.candidates.values()))

    def _score(self, run: Run) -> dict[str, float]:
        measures = parse_measures(self.metrics)
        values = trec_eval(run, {query: self.qrels[query] for query in self.queries}, measures).values()
        return {measure.name: sum(row[measure.name] for row in values) / len(values) for measure in measures}
