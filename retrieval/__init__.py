"""Indexing, search, BM25 and evaluation. Importing this package loads neither torch nor FAISS."""

from typing import TYPE_CHECKING

from ..modeling_cocondenser.exports import on_first_use

if TYPE_CHECKING:
    from .bm25 import BM25
    from .building import add_documents, build_index
    from .comparison import Comparison, compare
    from .evaluation import Evaluation, evaluate, evaluate_run
    from .export import encode_corpus
    from .index import Hit, Index
    from .one_shot import Retrieved, retrieve
    from .precision import with_precision
    from .reranking import rerank

_MODULES = {
    "BM25": "bm25",
    "Comparison": "comparison",
    "Evaluation": "evaluation",
    "Hit": "index",
    "Index": "index",
    "Retrieved": "one_shot",
    "add_documents": "building",
    "build_index": "building",
    "compare": "comparison",
    "encode_corpus": "export",
    "evaluate": "evaluation",
    "evaluate_run": "evaluation",
    "rerank": "reranking",
    "retrieve": "one_shot",
    "with_precision": "precision",
}

__all__ = [*_MODULES]
__getattr__ = on_first_use(__name__, _MODULES)
