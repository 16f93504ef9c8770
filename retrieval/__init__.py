"""Indexing, search, BM25 and evaluation. Importing this package loads neither torch nor FAISS."""

from .bm25 import BM25
from .building import add_documents, build_index
from .comparison import Comparison, compare
from .evaluation import Evaluation, evaluate, evaluate_run
from .export import encode_corpus
from .index import Hit, Index
from .precision import with_precision
from .reranking import rerank
from .retrieve import Retrieved, retrieve

__all__ = [
    "BM25",
    "Comparison",
    "Evaluation",
    "Hit",
    "Index",
    "Retrieved",
    "add_documents",
    "build_index",
    "compare",
    "encode_corpus",
    "evaluate",
    "evaluate_run",
    "rerank",
    "retrieve",
    "with_precision",
]
