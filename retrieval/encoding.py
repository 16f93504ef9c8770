"""Loading the encoder, and turning a stream of documents into vectors one bounded shard at a time."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from tqdm.auto import tqdm

from ..corpora import Document
from ..modeling_cocondenser.errors import InputError
from .processes import process_state
from .ranking import Block

if TYPE_CHECKING:
    import torch

    from ..modeling_cocondenser import DenseRetriever

logger = logging.getLogger(__name__)

Model: TypeAlias = "str | os.PathLike[str] | DenseRetriever"
EncodeTokens: TypeAlias = Callable[[Sequence[Any]], Any]
"""Stands in for a model's `encode_tokens` on passages, where some of the work was done before."""

SHARD_DOCUMENTS = 4096
SHARD_CHARACTERS = 1 << 23
PASSAGES_PER_CPU_STEP = 256  # of the progress bar
FORMAT_SETTINGS = (
    "pooling",
    "query_max_length",
    "passage_max_length",
    "query_prompt",
    "passage_prompt",
    "title_separator",
)


@dataclass(frozen=True)
class EncodedShard:
    block: Block
    passages: list[str]
    total_tokens: int
    cut_tokens: int


def load_encoder(model: Model) -> DenseRetriever:
    """Load a name or folder onto this process's device. A model that is already loaded stays where it is."""
    if not isinstance(model, str | os.PathLike):
        return model
    if model == "bm25":
        raise InputError("bm25 has no vectors to store. Give a dense model, or use `evaluate --model bm25`.")
    from ..modeling_cocondenser import DenseRetriever

    return DenseRetriever.from_backbone(os.fspath(model)).to(process_state().device)


def is_adapted(encoder: DenseRetriever) -> bool:
    return encoder.config.model_type == "cocondenser-adapted"


def encoder_settings(encoder: DenseRetriever) -> dict[str, Any]:
    settings = {name: getattr(encoder.settings, name) for name in FORMAT_SETTINGS}
    return settings | {"similarity": "cosine" if encoder.settings.unit_scores else "inner product"}


def into_shards(documents: Iterable[Document]) -> Iterator[list[Document]]:
    shard: list[Document] = []
    characters = 0
    for document in documents:
        shard.append(document)
        characters += len(document.title) + len(document.text)
        if len(shard) == SHARD_DOCUMENTS or characters >= SHARD_CHARACTERS:
            yield shard
            shard, characters = [], 0
    if shard:
        yield shard


def encode_shard(
    encoder: DenseRetriever,
    documents: Sequence[Document],
    split_long: bool,
    bar: tqdm,
    encode_tokens: EncodeTokens | None = None,
) -> EncodedShard:
    """Encode the documents, moving `bar` on by one for each."""
    passages, titles = [document.text for document in documents], [document.title for document in documents]
    offsets = np.arange(len(documents) + 1)
    if split_long:
        pieces = [split or [""] for split in encoder.split_passages(passages, titles)]
        offsets[1:] = np.cumsum([len(split) for split in pieces])
        titles = [title for title, split in zip(titles, pieces, strict=True) for _ in split]
        passages = [piece for split in pieces for piece in split]
    tokens = encoder.tokenize_passages(passages, titles)

    # The model sorts only what it is handed, so sort first: small steps then cost no padding.
    order = np.argsort([-len(ids) for ids in tokens.ids], kind="stable")
    vectors = np.empty((len(passages), encoder.dimension), dtype=np.float32)
    step = PASSAGES_PER_CPU_STEP if encoder.device.type == "cpu" else SHARD_DOCUMENTS
    steps = np.array_split(order, min(len(documents), -(-len(order) // step)))
    for rows, counted in zip(steps, np.array_split(np.arange(len(documents)), len(steps)), strict=True):
        vectors[rows] = (encode_tokens or encoder.encode_tokens)([tokens.ids[row] for row in rows])
        bar.update(len(counted))
    _refuse_non_finite(vectors)
    return EncodedShard(Block(vectors, offsets), passages, tokens.total_tokens, tokens.cut_tokens)


def encode_queries(encoder: DenseRetriever, texts: Iterable[str], progress: bool = False) -> torch.Tensor:
    """(queries, dimension), on the encoder's device, where exact search then runs."""
    vectors = encoder.encode_tokens(encoder.tokenize_queries(list(texts)).ids, side="query", progress=progress)
    _refuse_non_finite(vectors.numpy())
    return vectors.to(encoder.device)


def _refuse_non_finite(vectors: np.ndarray) -> None:
    if not np.isfinite(vectors).all():
        raise InputError("The model gives vectors that hold NaN or infinity. Use a checkpoint that has not diverged.")


def report_truncation(share: float, max_length: int, split_long: bool) -> None:
    if share > 0:
        remedy = "" if split_long else " With --split-long, `index` and `evaluate` read all of them."
        logger.info(f"{share:.1%} of the corpus's tokens lie past the limit of {max_length} and were cut off.{remedy}")
