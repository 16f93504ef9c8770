"""The development queries of a fine-tuning run, and the documents that they are measured on."""

from pathlib import Path
from random import Random

from ..corpora.relevance import passage_key
from ..corpora.task import Corpus, Judged
from ..retrieval.mining import Search, search_in_blocks
from ..trainers import Development

MOST_QUERIES = 1000
CANDIDATES = 20


def build_development(
    judged: Judged, corpus: Corpus, bm25: Search, work: Path, *, reranks: bool, most_documents: int
) -> Development:
    """Over the whole corpus if it is small. Otherwise, and for rerankers, over BM25's hits for fewer queries."""
    is_whole = not reranks and corpus.size <= most_documents
    limit = MOST_QUERIES if is_whole else min(MOST_QUERIES, max(1, most_documents // CANDIDATES))
    ids = Random(0).sample(sorted(judged.queries), min(limit, len(judged.queries)))
    queries = {id_: judged.queries[id_] for id_ in ids}
    texts = list(dict.fromkeys(queries.values()))
    hits = search_in_blocks(bm25, texts, CANDIDATES, lambda _, found: list(map(bm25.id, found)), work)
    candidates = {id_: hits[text] for id_, text in queries.items()}

    qrels = {id_: dict(judged.qrels[id_]) for id_ in queries}
    relevant = {document for grades in qrels.values() for document, grade in grades.items() if grade > 0}
    # Rows that bring their own passages name them by other ids than the corpus does.
    own = {passage.id: passage for passage in judged.positives if passage.id in relevant}
    keys, needed = set(map(passage_key, own.values())), relevant.union(*candidates.values())
    documents = {d.id: d for d in corpus if is_whole or d.id in needed or (keys and passage_key(d) in keys)}
    known = {passage_key(document): id_ for id_, document in documents.items()} if own else {}
    for id_ in sorted(own.keys() - documents.keys()):
        same = known.get(passage_key(own[id_]), id_)
        documents.setdefault(same, own[id_])
        for grades in qrels.values():
            if id_ in grades:
                grades[same] = grades.pop(id_)

    if reranks:
        scope = f"reranking BM25's top {CANDIDATES}"
    elif is_whole:
        scope = f"over all {len(documents):,} documents"
    else:
        scope = f"over a subset of {len(documents):,} of {corpus.size:,} documents: those judged, and BM25's best"
    note = f"{len(queries):,} development queries ({judged.origin}), {scope}."
    return Development(queries, qrels, documents, candidates, reranks, note=note)
