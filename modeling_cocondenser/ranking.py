"""What all four rankers share: how texts become the rows of a batch, the fine-tuning losses, and scoring."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .base import Batch, ChunkedModel, bare_config, in_batch_order
from .layout import Layout, send
from .losses import contrastive_losses, distillation_loss, group_contrastive_loss, inner_products, triplet_loss
from .text import Side, listed, pad_rows

PASSAGES_AT_ONCE = 1024
PAIRS_AT_ONCE = 256


class Window(NamedTuple):
    """One row of a batch. A text is one window or several, whose vectors are averaged by weight."""

    ids: list[int]
    weight: float = 1.0
    second_segment: int = 0  # where token type 1 begins, if anywhere


def side_of(batch: Batch, layout: Layout) -> Side:
    return "query" if batch["is_query"][layout.rows[0]] else "passage"


def full_precision(states: torch.Tensor) -> torch.Tensor:
    return states.to(torch.promote_types(states.dtype, torch.float32))


class RankingModel(ChunkedModel):
    """Scores passages for queries. In a training batch each query is followed by its positive, then its negatives."""

    label_names: tuple[str, ...] = ("is_query", "keys", "relevant_keys")
    has_windows = False
    is_bi_encoder = True
    numbers_per_score = 1  # held while `all_scores` is differentiated

    def __init__(self, config: Any, backbone: Any = None) -> None:
        stock_config = bare_config(config)
        super().__init__(config)
        self._build(stock_config, backbone)
        self.post_init()

    def _build(self, config: Any, backbone: Any) -> None:
        raise NotImplementedError

    def head_parameters(self, queries_only: bool = False) -> list[nn.Parameter]:
        """What is trained under any tuning. With `queries_only`, the part that passages' vectors do not depend on."""
        return []

    def query_windows(self, queries: Sequence[str]) -> list[list[Window]]:
        return [[Window(ids)] for ids in self.text.queries(queries).ids]

    def passage_windows(self, texts: Sequence[str], titles: Sequence[str]) -> list[list[Window]]:
        return [[Window(ids)] for ids in self.text.passages(texts, titles).ids]

    def all_scores(self, queries: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
        """(queries, passages)"""
        return inner_products(queries, passages)

    def paired_scores(self, queries: torch.Tensor, passages: torch.Tensor) -> torch.Tensor:
        """One score for each query and the passage beside it."""
        return (queries * passages).sum(dim=1)

    def training_batch(
        self, queries: Sequence[str], sizes: Sequence[int], texts: Sequence[str], titles: Sequence[str]
    ) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        """Rows for queries that have `sizes` passages each, and each row's passage (or -1, for a query)."""
        firsts = np.cumsum(sizes) - sizes
        sources = np.insert(np.arange(len(texts)), firsts, -1)
        own, passages = iter(self.query_windows(queries)), self.passage_windows(texts, titles)
        windows = [next(own) if source < 0 else passages[source] for source in sources.tolist()]
        return self._assemble(windows, sources < 0), np.repeat(sources, list(map(len, windows)))

    def _assemble(self, texts: Sequence[Sequence[Window]], is_query: Any) -> dict[str, torch.Tensor]:
        rows, counts = list(chain.from_iterable(texts)), list(map(len, texts))
        batch = pad_rows([row.ids for row in rows], self.text.pad_id)
        batch["is_query"] = torch.from_numpy(np.repeat(np.broadcast_to(is_query, len(texts)), counts))
        if self.has_windows:
            batch["opens_text"] = torch.tensor([not place for count in counts for place in range(count)])
            batch["window_weights"] = torch.tensor([row.weight for row in rows])
        if rows[0].second_segment:
            second = torch.tensor([row.second_segment for row in rows])
            batch["token_type_ids"] = (torch.arange(batch["input_ids"].shape[1]) >= second[:, None]).long()
        return batch

    @property
    def batch_label_names(self) -> tuple[str, ...]:  # type: ignore[override]
        windows = ("opens_text", "window_weights") if self.has_windows else ()
        return self.label_names + windows + (("teacher_scores",) if self.settings.loss == "distill" else ())

    def loss_weight(self, name: str) -> float:
        accompanies = name == "contrastive_loss" and self.settings.loss == "distill"
        return self.settings.contrastive_weight if accompanies else 1.0

    def _join_windows(self, vectors: torch.Tensor, labels: Batch) -> torch.Tensor:
        if not self.has_windows:
            return vectors
        opens, weights = labels["opens_text"], send(labels["window_weights"].to(vectors.dtype), vectors.device)
        joined = vectors.new_zeros(int(opens.sum()), vectors.shape[1])
        return joined.index_add(0, send(opens.cumsum(dim=0) - 1, vectors.device), vectors * weights[:, None])

    def batch_losses(self, vectors: torch.Tensor, labels: Batch) -> Iterator[tuple[str, torch.Tensor]]:
        vectors, settings = self._join_windows(vectors, labels), self.settings
        if self.has_windows:
            labels = {name: label[labels["opens_text"]] for name, label in labels.items()}
        if settings.loss != "contrastive" or not self.is_bi_encoder:
            with torch.autocast(vectors.device.type, enabled=False):
                passages, opens, scores = self._own_scores(vectors, labels)
            scores = _by_query(scores / settings.temperature, opens)
        if settings.loss == "triplet":
            yield "triplet_loss", triplet_loss(scores)
            return
        if settings.loss == "distill":
            taught = send(_by_query(labels["teacher_scores"][passages], opens), scores.device)
            yield "distillation_loss", distillation_loss(scores, taught)
        if not self.is_bi_encoder:
            yield "contrastive_loss", group_contrastive_loss(scores)
            return
        queries, passages = labels["is_query"].nonzero()[:, 0], (~labels["is_query"]).nonzero()[:, 0]
        positives = queries - torch.arange(len(queries))  # counted among the passages
        keys, scoring = (labels["keys"], labels["relevant_keys"]), (self.all_scores, self.numbers_per_score)
        for part in contrastive_losses(vectors, queries, passages, positives, *keys, settings.temperature, *scoring):
            yield "contrastive_loss", part

    def _own_scores(self, vectors: torch.Tensor, labels: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Which texts are passages, which of those are positives, and their scores for their own queries."""
        is_query = labels["is_query"]
        passages = (~is_query).nonzero()[:, 0]
        queries = is_query.nonzero()[:, 0][is_query.cumsum(dim=0)[passages] - 1]
        pairs = (vectors[send(rows, vectors.device)] for rows in (queries, passages))
        return passages, is_query[passages - 1], self.paired_scores(*pairs)

    def _infer(self, texts: Sequence[Sequence[Window]], is_query: bool = False) -> torch.Tensor:
        batch = self._assemble(texts, is_query)
        with self.inferring():
            layouts = self.plan_chunks(batch, self._inference_tokens())
            vectors = in_batch_order([self.encode_chunk(batch, layout).vectors for layout in layouts], layouts)
        return self._join_windows(vectors, batch)

    def score(
        self, queries: Sequence[str], passages: Sequence[str], titles: Sequence[str] | None = None
    ) -> torch.Tensor:
        """One fp32 score for each query and the passage beside it, in input order."""
        titled = list(zip(listed(passages), titles or [""] * len(passages), strict=True))
        pairs: dict[tuple[str, str], list[int]] = {}
        for place, (_, passage) in enumerate(zip(listed(queries), titled, strict=True)):
            pairs.setdefault(passage, []).append(place)
        scores, distinct = torch.empty(len(titled)), list(pairs)
        for start in range(0, len(distinct), PASSAGES_AT_ONCE):
            part = distinct[start : start + PASSAGES_AT_ONCE]
            places = [place for passage in part for place in pairs[passage]]
            owners = [number for number, passage in enumerate(part) for _ in pairs[passage]]
            with torch.no_grad():
                scores[places] = self._score([queries[place] for place in places], part, owners).float().cpu()
        return scores

    def _score(self, queries: list[str], passages: list[tuple[str, str]], owners: list[int]) -> torch.Tensor:
        """Query n meets `passages[owners[n]]`. Each distinct text is encoded once."""
        numbers = {query: number for number, query in enumerate(dict.fromkeys(queries))}
        own = self._infer(self.query_windows(list(numbers)), is_query=True)
        others = self._infer(self.passage_windows(*zip(*passages, strict=True)))
        pairs = torch.tensor([list(map(numbers.__getitem__, queries)), owners], device=own.device)
        with torch.autocast(own.device.type, enabled=False):
            return torch.cat([self.paired_scores(own[a], others[b]) for a, b in pairs.split(PAIRS_AT_ONCE, dim=1)])


def _by_query(values: torch.Tensor, opens: torch.Tensor) -> torch.Tensor:
    """(queries, most passages), with -inf after a query's last passage."""
    rows = opens.cumsum(dim=0) - 1
    columns = torch.arange(len(values)) - opens.nonzero()[:, 0][rows]
    table = values.new_full((int(rows[-1]) + 1, int(columns.max()) + 1), -torch.inf)
    return table.index_put((send(rows, values.device), send(columns, values.device)), values)
