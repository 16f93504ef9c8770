"""nDCG@10 in a lower precision beside fp32. The target is a difference of at most 0.005.

    python benchmarks/precision_quality.py COLLECTION [COLLECTION ...]

Prints one JSON line for each collection. With --rerank N, the model reorders BM25's best N and does not retrieve.
"""

import argparse
import json
from pathlib import Path

from cocondenser.corpora import open_collection
from cocondenser.retrieval import evaluate, evaluate_run, rerank, retrieve


def measure(folder: str, precision: str, arguments: argparse.Namespace) -> tuple[float, str]:
    """nDCG@10, and the precision that passed its check."""
    if not arguments.rerank:
        result = evaluate(arguments.model, folder, metrics="nDCG@10", precision=precision, progress=False)
        return result.metrics["nDCG@10"], result.settings["precision"]
    collection = open_collection(folder)
    documents, queries = list(collection.documents("test")), collection.queries("test")
    first = retrieve("bm25", documents, queries, arguments.rerank, progress=False).run
    run = rerank(arguments.model, first, documents, queries, precision=precision, progress=False)
    return evaluate_run(run, collection.qrels("test"), "nDCG@10").metrics["nDCG@10"], precision


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collections", nargs="+", metavar="COLLECTION")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--rerank", type=int, metavar="N")
    options = parser.parse_args()
    for name in options.collections:
        results = [measure(name, precision, options) for precision in options.precisions]
        print(
            json.dumps({"collection": Path(name).name} | {used: round(value, 4) for value, used in results}), flush=True
        )
