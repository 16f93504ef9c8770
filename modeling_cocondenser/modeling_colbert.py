"""ColBERT: a vector for each token, and each query token takes its best match in the passage."""

import string
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .base import Batch, Encoded
from .errors import InputError
from .layout import Layout
from .losses import block_scale
from .products import linear, product
from .ranking import Window, full_precision, side_of
from .text import Side
from .towers import Ranker, SidesConfig

MARKERS = {"query": "[unused0]", "passage": "[unused1]"}
SIMILARITIES_AT_ONCE = 2**22


class ColBertConfig(SidesConfig):
    model_type = "cocondenser-colbert"

    projection_size: int = 128


class ColBertRanker(Ranker):
    """A text's representation is (positions, 128): unit vectors, and zeros at the positions that are not scored."""

    config_class = ColBertConfig
    default_settings = {"query_max_length": 32, "passage_max_length": 220}

    def _build(self, config: Any, backbone: Any) -> None:
        super()._build(config, backbone)
        self.head = nn.Linear(config.encoder_config.hidden_size, config.projection_size, bias=False)

    def head_parameters(self, queries_only: bool = False) -> list[nn.Parameter]:
        return [] if queries_only else super().head_parameters()

    @property
    def numbers_per_score(self) -> int:  # type: ignore[override]
        return max(1, self.settings.query_max_length // 8)  # one small index for each query position

    @property
    def _scored_prompt(self) -> int:
        return self.prompt_length if self.settings.score_prompt else 0

    @cached_property
    def _punctuation(self) -> list[int]:
        spellings = self.text.pieces([space + mark for mark in string.punctuation for space in ("", " ")])
        return sorted({pieces[-1] for pieces in spellings if pieces} - {self.tokenizer.unk_token_id})

    def _marked(self, rows: list[list[int]], side: Side, max_length: int) -> list[list[int]]:
        """A vocabulary without BERT's unused tokens gets no marker; its queries still differ by their fillers."""
        marker, text = self.text.backend.token_to_id(MARKERS[side]), self.text
        if marker is None:
            return rows
        contents = (ids[len(text.opening) : len(ids) - len(text.closing)] for ids in rows)
        return [[*text.opening, marker, *ids[: max_length - text.special_count - 1], *text.closing] for ids in contents]

    def query_windows(self, queries: Sequence[str]) -> list[list[Window]]:
        length, filler = self.settings.query_max_length, self.tokenizer.mask_token_id
        if filler is None:
            raise InputError(f"ColBERT fills queries with a mask token, and {self.name_or_path} has none.")
        rows = self._marked(self.text.queries(queries).ids, "query", length)
        return [[Window(ids + [filler] * (length - len(ids)))] for ids in rows]

    def passage_windows(self, texts: Sequence[str], titles: Sequence[str]) -> list[list[Window]]:
        rows = self._marked(self.text.passages(texts, titles).ids, "passage", self.settings.passage_max_length)
        return [[Window(ids)] for ids in rows]

    def encode_chunk(self, batch: Batch, layout: Layout) -> Encoded:
        ids, rows, columns = layout.pack(batch["input_ids"]), layout.token_rows, layout.token_columns
        is_scored = columns < layout.lengths[rows]
        if side_of(batch, layout) == "query":  # fillers are scored, but not attended to
            ends = np.where(is_scored & (ids != self.tokenizer.mask_token_id), columns + 1, 1)
            layout = layout.resized(np.maximum.reduceat(ends, layout.starts), layout.widths)
        else:
            is_scored &= ~np.isin(ids, self._punctuation)
        count, lead = len(layout.rows), self._scored_prompt
        width = lead + batch["input_ids"].shape[1]
        positions = np.concatenate([np.flatnonzero(is_scored), layout.size + np.arange(count * lead)])
        prompt_slots = np.arange(count)[:, None] * width + np.arange(lead)
        slots = np.concatenate([(rows * width + lead + columns)[is_scored], prompt_slots.ravel()])
        vectors = functional.normalize(full_precision(linear(self.head, self.states(batch, layout, positions))))
        placed = vectors.new_zeros(count * width, vectors.shape[1]).index_copy_(0, layout.tensor(slots), vectors)
        return Encoded(placed.unflatten(0, (count, width)))

    def encode_queries(self, texts: Sequence[str]) -> list[torch.Tensor]:
        """For each query, the fp32 vectors of its scored positions."""
        return _scored(self._infer(self.query_windows(texts), is_query=True))

    def encode_passages(self, texts: Sequence[str], titles: Sequence[str] | None = None) -> list[torch.Tensor]:
        """For each passage, the fp32 vectors of its scored positions."""
        return _scored(self._infer(self.passage_windows(texts, titles or [""] * len(texts))))

    def paired_scores(self, queries: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
        queries = queries[:, : self._scored_prompt + self.settings.query_max_length]
        return torch.baddbmm(_absence(passages)[:, None], queries, passages.mT).max(dim=2).values.sum(dim=1)

    def all_scores(self, queries: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
        return _MaxSim.apply(queries[:, : self._scored_prompt + self.settings.query_max_length], passages)


def _scored(representations: torch.Tensor) -> list[torch.Tensor]:
    return [vectors[vectors.any(dim=1)] for vectors in representations.float().cpu()]


def _absence(passages: torch.Tensor) -> torch.Tensor:
    """Added to similarities, it puts unscored positions below any pair of unit vectors."""
    return (passages.detach().any(dim=2).to(passages.dtype) - 1) * 4


class _MaxSim(torch.autograd.Function):
    """Keeps only each best match's place, so the backward pass costs a gather and no matrix product."""

    @staticmethod
    def forward(ctx: Any, queries: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
        tokens, width = queries.flatten(0, 1).contiguous(), passages.shape[1]
        step, found = max(1, block_scale(tokens) * SIMILARITIES_AT_ONCE // (len(tokens) * width)), []
        for part in passages.split(step):
            similarities = product(tokens, part.flatten(0, 1), _absence(part).flatten())
            found.append(similarities.unflatten(1, (-1, width)).max(dim=2))
        places = torch.cat([best.indices for best in found], dim=1).int()
        firsts = width * torch.arange(len(passages), dtype=places.dtype, device=places.device)
        ctx.save_for_backward(queries, passages, places + firsts)
        return torch.cat([best.values for best in found], dim=1).unflatten(0, queries.shape[:2]).sum(dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        queries, passages, places = ctx.saved_tensors
        weights = gradient.repeat_interleave(queries.shape[1], dim=0)
        with torch.enable_grad():
            tokens = passages.detach().flatten(0, 1).requires_grad_()
            matched = functional.embedding_bag(places, tokens, mode="sum", per_sample_weights=weights)
        (token_gradient,) = torch.autograd.grad(matched, tokens, queries.flatten(0, 1))
        return matched.detach().view_as(queries), token_gradient.view_as(passages)
