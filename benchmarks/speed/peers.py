"""The other libraries' side of each row. Each function imports what it needs, as a script of its own would.

Training runs in a bare loop, which is quicker than the library's trainer. On a GPU, all of it runs in bf16.
"""

from typing import Any

from job import Job, Turns, shares


def _model(job: Job, trains: bool = False) -> Any:
    import sentence_transformers as library

    kind, length = job.options.get("ranker"), job.options.get("max_length")
    if kind == "colbert":
        model = library.MultiVectorEncoder(job.model, device=job.device)
        model[0].document_length, model[0].query_expansion = length, {"strategy": "fixed", "length": 32}
    elif kind == "monobert" or length is None:
        model = library.CrossEncoder(job.model, device=job.device, num_labels=1, max_length=length)
    else:
        model = library.SentenceTransformer(job.model, device=job.device)
        model.max_seq_length = length
    return model if trains or job.device == "cpu" else model.bfloat16()


def _loss(model: Any, kind: str, mini_batch: int | None, tokens: int | None) -> Any:
    if kind == "monobert":
        from sentence_transformers.cross_encoder.losses import ListNetLoss

        return ListNetLoss(model, mini_batch_size=mini_batch or -1)
    if kind == "colbert":
        from sentence_transformers.multi_vector_encoder import losses

        plain, cached = (
            losses.MultiVectorMultipleNegativesRankingLoss,
            losses.CachedMultiVectorMultipleNegativesRankingLoss,
        )
    else:
        from sentence_transformers.sentence_transformer import losses

        plain, cached = losses.MultipleNegativesRankingLoss, losses.CachedMultipleNegativesRankingLoss
    if tokens:
        return cached(model, mini_batch_num_tokens=tokens)
    return cached(model, mini_batch_size=mini_batch) if mini_batch else plain(model)


def finetune(job: Job, turns: Turns, mini_batch: int | None = None, tokens: int | None = None) -> None:
    import torch
    from sentence_transformers.util import batch_to_device

    model, kind = _model(job, trains=True), job.options.get("ranker", "dense")
    if job.options.get("tuning") == "lora":
        from peft import LoraConfig

        model.add_adapter(LoraConfig(r=16, lora_alpha=16, lora_dropout=0.1, target_modules=["query", "value"]))
    if job.device != "cpu":  # as Accelerate does for its trainer
        model.forward = torch.autocast(job.device, torch.bfloat16)(model.forward)
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    loss, optimizer = _loss(model, kind, mini_batch, tokens), torch.optim.AdamW(trained, lr=2e-5, fused=True)
    for rows in shares(turns, job.records("train.jsonl")):
        queries, *passages = ([row[name] for row in rows] for name in ("query", "positive", "negative"))
        if kind == "monobert":
            inputs = [queries, list(zip(*passages, strict=True))]
            labels = [torch.tensor([1.0, -100.0], device=job.device)] * len(rows)
        else:
            columns = [
                model.preprocess(queries, task="query"),
                *(model.preprocess(c, task="document") for c in passages),
            ]
            inputs, labels = [batch_to_device(column, model.device) for column in columns], None
        loss(inputs, labels).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def encode_passages(job: Job, turns: Turns, batch_size: int) -> None:
    model = _model(job)
    for texts in shares(turns, job.texts("corpus")):
        model.encode_document(texts, batch_size=batch_size)


def encode_queries(job: Job, turns: Turns, batch_size: int) -> None:
    model = _model(job)
    for texts in shares(turns, job.texts("queries")):
        for call in [[text] for text in texts] if job.options.get("singly") else [texts]:
            model.encode_query(call, batch_size=batch_size)


def rerank(job: Job, turns: Turns, batch_size: int) -> None:
    model = _model(job)
    if job.options.get("ranker") != "colbert":
        for pairs in shares(turns, job.pairs()):
            model.predict(pairs, batch_size=batch_size)
        return
    queries = job.texts("queries")
    for texts in shares(turns, job.texts("corpus")):
        model.similarity(model.encode_query(queries), model.encode_document(texts, batch_size=batch_size))


def mine(job: Job, turns: Turns, batch_size: int) -> None:
    from datasets import Dataset
    from sentence_transformers.util import mine_hard_negatives

    model, rows = _model(job), job.records("train.jsonl")
    options = {"sampling_strategy": "random", "output_format": "n-tuple", "verbose": False, "batch_size": batch_size}
    for texts in shares(turns, job.texts("corpus")):
        pairs = Dataset.from_dict({name: [row[name] for row in rows[: len(texts)]] for name in ("query", "positive")})
        depth = min(job.options["depth"], len(texts) - 2)  # less in the warm-up
        count = min(job.options["negatives"], depth)
        mine_hard_negatives(pairs, model, corpus=texts, range_max=depth, num_negatives=count, **options)


def evaluate(job: Job, turns: Turns, batch_size: int) -> None:
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    model, queries = _model(job), {record["_id"]: record["text"] for record in job.records("queries.jsonl")}
    relevant = {query: {query.replace("q", "d")} for query in queries}
    measures = {"accuracy_at_k": [1], "precision_recall_at_k": [100], "batch_size": batch_size, "write_csv": False}
    for records in shares(turns, job.records("corpus.jsonl")):
        corpus = {record["_id"]: record["text"] for record in records}
        InformationRetrievalEvaluator(queries, corpus, relevant, **measures)(model)


def bm25(job: Job, turns: Turns) -> None:
    import bm25s
    from Stemmer import Stemmer

    queries, options = job.texts("queries"), {"stopwords": "en", "stemmer": Stemmer("english"), "show_progress": False}
    for texts in shares(turns, job.texts("corpus")):
        index = bm25s.BM25()
        index.index(bm25s.tokenize(texts, **options), show_progress=False)
        _as_run(*index.retrieve(bm25s.tokenize(queries, **options), k=min(100, len(texts)), show_progress=False))


def encode_and_search(job: Job, turns: Turns, batch_size: int) -> None:
    import faiss
    import numpy as np

    model = _model(job)
    index = faiss.IndexFlatIP(model.get_embedding_dimension())
    index.add(np.random.default_rng(0).random((job.options["passages"], index.d), np.float32) - 0.5)
    for queries in shares(turns, job.texts("queries")):
        for query in queries:
            index.search(model.encode_query([query], batch_size=batch_size), 10)


def search(job: Job, turns: Turns, kind: str) -> None:
    import faiss
    import numpy as np

    generator, passages, count = np.random.default_rng(0), job.options["passages"], len(job.texts("queries"))
    index = faiss.index_factory(768, kind, faiss.METRIC_INNER_PRODUCT)
    inner = faiss.downcast_index(getattr(index, "base_index", index))
    if "ef_search" in job.options:
        inner.hnsw.efConstruction, inner.hnsw.efSearch = 80, job.options["ef_search"]
    if "nprobe" in job.options:  # as many candidates are rescored as ours rescores
        inner.nprobe, index.k_factor = job.options["nprobe"], 4 + 32 * job.options["nprobe"] / 100
    vectors = generator.random((passages, 768), np.float32) - 0.5
    index.train(vectors[:4000])
    index.add(vectors)
    del vectors
    for _ in turns:
        queries = generator.random((count, 768), np.float32) - 0.5
        for call in queries[:, None] if job.options.get("singly") else [queries]:
            _as_run(*reversed(index.search(call, 100)))


def _as_run(rows: Any, scores: Any) -> list[dict[str, float]]:
    """Scores by document id, as ours returns them."""
    hits = zip(rows.tolist(), scores.tolist(), strict=True)
    return [{f"d{row}": score for row, score in zip(*own, strict=True)} for own in hits]
