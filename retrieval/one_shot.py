"""One-shot search of a corpus, for evaluation and mining, with no index folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from ..corpora import Document, Run
from ..modeling_cocondenser.errors import InputError
from .bm25 import BM25, TermIndex
from .encoding import (
    Model,
    encode_queries,
    encode_shard,
    encoder_settings,
    into_shards,
    load_encoder,
    report_truncation,
)
from .fusion import check_bm25_weight, choose_bm25_weight, fuse_all, fusion_depth
from .precision import check_precision, precision_of, texts_of, with_precision
from .ranking import Block, check_top_k, rank_exactly, to_run


@dataclass(frozen=True)
class Retrieved:
    """A run, with what is needed to tell whether another is comparable."""

    run: Run
    document_ids: list[str]
    truncated_share: float
    settings: dict[str, Any]


def retrieve(
    model: Model,
    documents: Iterable[Document],
    queries: Mapping[str, str],
    top_k: int,
    *,
    split_long: bool = False,
    hybrid: bool = False,
    bm25_weight: float | None = None,
    precision: str | None = None,
    progress: bool = True,
) -> Retrieved:
    """Search exactly with "bm25" or a dense model. A dense model holds one shard of the corpus at a time.

    `hybrid` fuses a dense model's scores with BM25's, which holds the whole corpus's terms in memory.
    `precision` is that of the passages' encoding; see `with_precision`.
    """
    check_top_k(top_k)
    check_precision(precision, model)
    check_bm25_weight(hybrid, bm25_weight)
    total = len(documents) if isinstance(documents, Sized) else None
    fields = ["text"]

    def noting_titles() -> Iterator[Document]:
        for document in documents:
            if document.title and "title" not in fields:
                fields.insert(0, "title")
            yield document

    if model == "bm25":
        if hybrid:
            raise InputError("--hybrid fuses BM25 with a dense model; give such a model as --model.")
        bm25 = BM25(tqdm(noting_titles(), "Indexing for BM25", total, unit=" documents", disable=not progress))
        run = bm25.search(queries, top_k, progress=progress)
        return Retrieved(run, bm25.ids, 0.0, {"similarity": "bm25", "fields": fields})

    encoder = passage_encoder = load_encoder(model)
    weight = choose_bm25_weight(encoder, hybrid, bm25_weight)
    ids: list[str] = []
    terms = TermIndex() if hybrid else None
    total_tokens = cut_tokens = 0

    def blocks() -> Iterator[Block]:
        nonlocal passage_encoder, total_tokens, cut_tokens
        with tqdm(desc="Encoding", total=total, unit=" documents", disable=not progress) as bar:
            for shard in into_shards(noting_titles()):
                if not ids:
                    passage_encoder = with_precision(encoder, precision, texts_of(shard))
                encoded = encode_shard(passage_encoder, shard, split_long, bar)
                ids.extend(document.id for document in shard)
                if terms is not None:
                    for document in shard:
                        terms.add(document)
                total_tokens += encoded.total_tokens
                cut_tokens += encoded.cut_tokens
                yield encoded.block

    depth = fusion_depth(top_k) if hybrid else top_k
    rankings = rank_exactly(encode_queries(encoder, queries.values(), progress), blocks(), depth)
    if terms is not None and weight is not None:
        rankings = fuse_all(rankings, terms, queries.values(), weight, top_k)
    run = to_run(queries, rankings, ids.__getitem__)
    share = cut_tokens / max(total_tokens, 1)
    if progress:
        report_truncation(share, encoder.settings.passage_max_length, split_long)
    search = {"split_long": split_long, "fields": fields, "hybrid": hybrid} | (
        {"bm25_weight": weight} if hybrid else {}
    )
    return Retrieved(run, ids, share, encoder_settings(encoder) | search | {"precision": precision_of(passage_encoder)})
