"""A retriever whose vectors also carry the terms of one corpus, so that one inner product adds lexical evidence."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .embedder_files import write_refusal
from .layout import Layout, send
from .modeling_retriever import RetrieverOutput, scoring_vectors
from .modeling_towers import TowerConfig, TowerRetriever
from .text import Side, pad_rows

BM25_K1, BM25_B = 1.2, 0.5


class AdaptedConfig(TowerConfig):
    model_type = "cocondenser-adapted"

    piece_count: int = 0
    word_count: int = 0
    term_count: int = 0
    added_size: int = 0  # dimensions after the encoder's; with none, passages keep the encoder's vectors
    encoder_length: int = 256  # the encoder reads this much of a passage, and the terms come from all of it


def bm25_damping(lengths: Any, mean_length: Any) -> Any:
    """A term that occurs n times in a passage weighs n / (n + this)."""
    return BM25_K1 * (1 - BM25_B + BM25_B * lengths / mean_length)


class Lexicon(nn.Module):
    """Joins word pieces into words, known by a hash, and words into terms. Term 0 stands for no term."""

    codes: torch.Tensor
    attaches: torch.Tensor  # the piece carries on a word
    is_open: torch.Tensor  # another piece may carry on from it
    keys: torch.Tensor  # of the known words, rising from 0
    terms: torch.Tensor

    def __init__(self, piece_count: int, word_count: int) -> None:
        super().__init__()
        sizes = {"codes": piece_count, "keys": word_count, "terms": word_count}
        for name, size in sizes.items():
            self.register_buffer(name, torch.zeros(size, dtype=torch.int64))
        for name in ("attaches", "is_open"):
            self.register_buffer(name, torch.zeros(piece_count, dtype=torch.bool))

    def words(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The word that each token is part of, and each word's key, which is 0 past the last word."""
        after_open = functional.pad((self.is_open[ids] * mask).long(), (1, 0))[:, :-1]
        word = (1 - self.attaches[ids] * mask * after_open).cumsum(dim=1) - 1
        return word, torch.zeros_like(ids).scatter_add(1, word, self.codes[ids] * mask)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        _, keys = self.words(ids, mask)
        places, last = torch.zeros_like(keys), len(self.keys) - 1
        for power in reversed(range(last.bit_length())):  # a binary search; ONNX has no searchsorted
            further = (places + 2**power).clamp(max=last)
            places = torch.where(self.keys[further] <= keys, further, places)
        return self.terms[places] * (self.keys[places] == keys)


class TermTable(nn.Module):
    """One vector per term, as a row of bytes and a scale."""

    rows: torch.Tensor
    scales: torch.Tensor

    def __init__(self, term_count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(term_count, size, dtype=torch.int8))
        self.register_buffer("scales", torch.zeros(term_count))

    def forward(self, terms: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return ((weights * self.scales[terms])[:, None] @ self.rows[terms].to(weights.dtype))[:, 0]


class AdaptedRetriever(TowerRetriever):
    """A passage's vector is the encoder's, followed by a sketch of its BM25 weights.

    A query's vector is the encoder's plus a row for each of its terms, whose inner product with a passage's
    vector estimates that term's BM25 weight there.
    """

    config_class = AdaptedConfig
    variances: torch.Tensor  # of each term's BM25 weight over the corpus
    mean_length: torch.Tensor

    def _build(self, config: Any, backbone: Any) -> None:
        super()._build(config, backbone)
        size = (config.projection_size or config.encoder_config.hidden_size) + config.added_size
        self.lexicon = Lexicon(config.piece_count, config.word_count)
        self.query_table = TermTable(config.term_count, size)
        self.passage_table = TermTable(config.term_count, config.added_size - 1) if config.added_size else None
        self.register_buffer("variances", torch.zeros(config.term_count))
        self.register_buffer("mean_length", torch.ones(()))

    @property
    def dimension(self) -> int:
        return super().dimension + self.config.added_size

    def _with_terms(self, pooled: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, side: Side) -> torch.Tensor:
        if side == "passage" and self.passage_table is None:
            return pooled
        vectors, terms = scoring_vectors(pooled, self.settings), self.lexicon(ids, mask)
        if side == "query":
            # Dividing by the spread of the query's BM25 scores gives every query the same balance.
            spread = self.variances[terms].sum(dim=1, keepdim=True).clamp(min=1e-12).sqrt().to(vectors.dtype)
            added = self.query_table(terms, (terms > 0) / spread)
            return functional.pad(vectors, (0, self.config.added_size)) + added
        counts = (terms[:, :, None] == terms[:, None, :]).sum(dim=2).to(vectors.dtype)
        damping = bm25_damping((terms > 0).sum(dim=1, keepdim=True), self.mean_length)
        sketch = self.passage_table(terms, 1 / (counts + damping)).to(vectors.dtype)  # type: ignore[misc]
        # The last dimension makes up a length of 1, so that normalising the vector favours no passage.
        lengths = sketch.square().sum(dim=1, keepdim=True)
        return torch.cat([vectors, sketch / lengths.clamp(min=1).sqrt(), (1 - lengths).clamp(min=0).sqrt()], dim=1)

    def add_terms(self, pooled: torch.Tensor, rows: Sequence[Any], side: Side) -> torch.Tensor:
        """The vectors of rows of token ids, from what the encoder made of their `encoder_rows`."""
        padded = pad_rows(rows, self.text.pad_id)
        ids, mask = (send(padded[name], self.device) for name in ("input_ids", "attention_mask"))
        return self._with_terms(pooled.to(self.device), ids, mask, side)

    def _encoder_input(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Passages cut to the encoder's length, with their closing tokens, and padded on the right."""
        limit, lengths = self.config.encoder_length, mask.sum(dim=1, keepdim=True)
        columns = torch.arange(ids.shape[1], device=ids.device)[:limit]
        skipped = (lengths - limit).clamp(min=0) * (columns >= limit - len(self.text.closing))
        sources = (mask.long().argmax(dim=1, keepdim=True) + columns + skipped).clamp(max=ids.shape[1] - 1)
        return torch.where(columns < lengths, ids.gather(1, sources), self.text.pad_id), (columns < lengths).long()

    def encoder_rows(self, rows: Sequence[Any]) -> list[np.ndarray]:
        """What the encoder reads of these passages."""
        ids, mask = self._encoder_input(*pad_rows(rows, self.text.pad_id).values())
        return [row[:length] for row, length in zip(ids.numpy(), mask.sum(dim=1).tolist(), strict=True)]

    def pool_chunk(self, token_ids: np.ndarray, layout: Layout, side: Side) -> torch.Tensor:
        rows = [token_ids[start : start + length] for start, length in zip(layout.starts, layout.lengths, strict=True)]
        if side == "passage" and self.passage_table is not None and layout.lengths[0] > self.config.encoder_length:
            read = pad_rows(self.encoder_rows(rows), self.text.pad_id)
            lengths = read["attention_mask"].sum(dim=1).numpy()
            layout = Layout(np.arange(len(rows)), lengths, self._block_padding(), layout.device)
            token_ids = layout.pack(read["input_ids"])
        return self.add_terms(super().pool_chunk(token_ids, layout, side), rows, side)

    def forward(  # type: ignore[override]
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        side: Side = "passage",
        **labels: Any,
    ) -> RetrieverOutput:
        if labels.get("is_query") is not None or (side == "passage" and self.passage_table is None):
            return super().forward(input_ids, attention_mask, token_type_ids, side=side, **labels)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        read = self._encoder_input(input_ids, mask) if side == "passage" else (input_ids, mask)
        encoded = super().forward(*read, side=side)
        vectors = self._with_terms(encoded.embeddings, input_ids, mask, side)  # type: ignore[arg-type]
        embeddings = functional.normalize(vectors) if self.settings.normalize else vectors
        return RetrieverOutput(last_hidden_state=encoded.last_hidden_state, embeddings=embeddings)

    def split_passages(self, texts: Sequence[str], titles: Sequence[str] | None = None) -> list[list[str]]:
        """A text that fits stays whole. A longer one is cut into parts that the encoder reads to their end."""
        parts = super().split_passages(texts, titles)
        long = [row for row, split in enumerate(parts) if len(split) > 1]
        if long and self.passage_table is not None:
            narrow = copy.copy(self.text)
            narrow.settings = replace(self.settings, passage_max_length=self.config.encoder_length)
            again = narrow.split_passages(
                [texts[row] for row in long], [titles[row] for row in long] if titles else None
            )
            for row, split in zip(long, again, strict=True):
                parts[row] = split
        return parts

    def passage_fingerprint(self) -> str:
        if self.passage_table is None or self.tuning is not None:
            return super().passage_fingerprint()
        digest = hashlib.sha256(f"{super().passage_fingerprint()} {self.config.encoder_length}".encode())
        for tensor in (*self.lexicon.buffers(), *self.passage_table.buffers(), self.mean_length[None]):
            digest.update(tensor.cpu().numpy().data)
        return digest.hexdigest()

    def _save_for_other_loaders(self, folder: Path) -> None:
        write_refusal(folder, self.text)  # none of them would apply the tables
