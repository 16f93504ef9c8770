"""Index and search a million 768-dimensional vectors: peak memory, and growth with size.

Random vectors stand in for the encoder's, whose cost would hide the index's own. Reading, tokenising and
storing are real. Each size runs in a fresh process, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from cocondenser.modeling_cocondenser import DenseRetriever
from cocondenser.retrieval import Index, build_index

DIMENSION, TOP_K = 768, 100


class RandomVectors(DenseRetriever):
    dimension = DIMENSION

    def encode_tokens(self, ids, *args, **kwargs):
        return torch.rand(len(ids), DIMENSION) - 0.5


def timed(work, repeats=3):
    """The best time."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def measure(model_name: str, passages: int, query_count: int) -> dict:
    model = DenseRetriever.from_backbone(model_name)
    model.__class__ = RandomVectors
    corpus = ({"id": f"d{number}", "text": f"passage number {number}"} for number in range(passages))
    queries = {str(number): "query" for number in range(query_count)}
    with tempfile.TemporaryDirectory() as folder:
        index_seconds = timed(lambda: build_index(model, corpus, folder, progress=False), repeats=1)
        index = Index.open(folder, model)
        search_seconds = timed(lambda: index.search_many(queries, TOP_K))
        one_query_seconds = timed(lambda: index.search("query"))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "passages": passages,
        "index_seconds": index_seconds,
        "search_seconds": search_seconds,
        "one_query_seconds": one_query_seconds,
        "peak_bytes": peak,
        "vector_bytes": passages * DIMENSION * 4,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=256)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="supplies the tokenizer")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = (
            pool.submit(measure, arguments.model, passages, arguments.queries).result()
            for passages in (arguments.passages // 10, arguments.passages)
        )
    ratios = {
        "peak_memory_over_vectors": large["peak_bytes"] / large["vector_bytes"],
        "index_time_for_10x_passages": large["index_seconds"] / small["index_seconds"],
        "search_time_for_10x_passages": large["search_seconds"] / small["search_seconds"],
    }
    print(
        json.dumps(ratios | {"queries": arguments.queries, "threads": torch.get_num_threads(), "runs": [small, large]})
    )


if __name__ == "__main__":
    main()
