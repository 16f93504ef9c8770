"""monoBERT: a cross-encoder, which reads query and passage together."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForSequenceClassification
from transformers.activations import ACT2FN

from .base import Batch, Encoded, bare_config
from .errors import InputError
from .layout import Layout
from .loading import load_stock
from .ranking import PASSAGES_AT_ONCE, Window, full_precision
from .source import Source
from .towers import Ranker, SidesConfig

logger = logging.getLogger(__name__)

_ROBERTA_HEAD = ("classifier.dense", "tanh", "classifier.out_proj")
# A stock classifier's layer after [CLS], that layer's activation, and its output layer.
STOCK_HEADS = {
    "bert": ("bert.pooler.dense", "tanh", "classifier"),
    "camembert": _ROBERTA_HEAD,
    "deberta-v2": ("pooler.dense", "gelu", "classifier"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
    "electra": ("classifier.dense", "gelu", "classifier.out_proj"),
    "mpnet": _ROBERTA_HEAD,
    "roberta": _ROBERTA_HEAD,
    "xlm-roberta": _ROBERTA_HEAD,
}


def is_cross_encoder(config: Any) -> bool:
    return (config.architectures or [""])[0].endswith("ForSequenceClassification")


def refuse_many_labels(name: Any, config: Any) -> None:
    if config.num_labels > 2:
        raise InputError(f"{name} has {config.num_labels} outputs; a cross-encoder has one score, or two classes.")


class MonoBertConfig(SidesConfig):
    model_type = "cocondenser-monobert"

    pooler_activation: str | None = None  # only a head taken over from a stock cross-encoder has a pooler


class MonoBertRanker(Ranker):
    """`passage_max_length` is the length of a whole pair. It is the passage that gets shortened."""

    config_class = MonoBertConfig
    default_settings = {"passage_max_length": 512, "document_max_length": 800}
    label_names = ("is_positive",)
    has_windows = True
    is_bi_encoder = False

    def _build(self, config: Any, backbone: Any) -> None:
        super()._build(config, backbone)
        size, activation = config.encoder_config.hidden_size, config.pooler_activation
        pooler = [nn.Linear(size, size), ACT2FN[activation]] if activation else []
        self.head = nn.Sequential(*pooler, nn.Dropout(0.1), nn.Linear(size, 1))

    @classmethod
    def _from_source(cls, source: Source) -> Self:
        config = source.config
        if not is_cross_encoder(config):
            return super()._from_source(source)
        refuse_many_labels(source.name, config)
        if config.model_type not in STOCK_HEADS:
            logger.warning("The head of %s is of a kind that is not read, so a new one replaces it.", source.name)
            return super()._from_source(source)
        pooler, activation, output = STOCK_HEADS[config.model_type]
        stock, missing, _ = load_stock(
            AutoModelForSequenceClassification, source.name, bare_config(config), keep_pooler=True, **source.hub
        )
        if missing:
            raise InputError(f"{source.name} lacks {', '.join(sorted(missing))}.")
        layers = [stock.get_submodule(name).state_dict() for name in (pooler, output)]
        if config.num_labels == 2:  # the log odds of the second class
            layers[1] = {name: tensor[1:] - tensor[:1] for name, tensor in layers[1].items()}
        if hasattr(stock.base_model, "pooler"):
            stock.base_model.pooler = None
        length = min(source.tokenizer.model_max_length, 2**20)
        as_stock = {"passage_max_length": length, "query_max_length": length, "document_max_length": 0}
        activation = getattr(config, "pooler_hidden_act", activation)
        model = cls._around(stock.base_model, source, as_stock, pooler_activation=activation)
        model.head[0].load_state_dict(layers[0])
        model.head[-1].load_state_dict(layers[1])
        return model

    @cached_property
    def _template(self) -> tuple[list[int], list[int], list[int]]:
        """The special tokens before, between and after the two texts."""
        pair = self.text.backend.encode("a", "a")
        first, second = (np.flatnonzero([own == text for own in pair.sequence_ids]) for text in (0, 1))
        parts = pair.ids[: first[0]], pair.ids[first[-1] + 1 : second[0]], pair.ids[second[-1] + 1 :]
        return parts if parts[0] else (self.text.opening, self.text.closing, self.text.closing)

    def _pair_windows(self, queries: Sequence[str], texts: Sequence[str], titles: Sequence[str]) -> list[list[Window]]:
        opening, between, closing = self._template
        settings, text = self.settings, self.text
        room = settings.passage_max_length - len(opening + between + closing)
        query_room = min(settings.query_max_length - text.special_count, room // 2)
        distinct = list(dict.fromkeys(queries))
        pieces = text.pieces([(settings.query_prompt + query).strip() for query in distinct])
        asked = {query: ids[:query_room] for query, ids in zip(distinct, pieces, strict=True)}
        # A long document's windows are the same for every query.
        rooms = [room - (query_room if settings.document_max_length else len(asked[query])) for query in queries]
        pairs = []
        for query, windows in zip(queries, text.windows(texts, titles, rooms), strict=True):
            first = opening + asked[query] + between
            pairs.append([Window(first + window + closing, 1 / len(windows), len(first)) for window in windows])
        return pairs

    def training_batch(
        self, queries: Sequence[str], sizes: Sequence[int], texts: Sequence[str], titles: Sequence[str]
    ) -> tuple[dict[str, torch.Tensor], np.ndarray]:
        asked = [query for query, size in zip(queries, sizes, strict=True) for _ in range(size)]
        pairs = self._pair_windows(asked, texts, titles)
        sources = np.repeat(np.arange(len(texts)), list(map(len, pairs)))
        is_positive = torch.from_numpy(np.isin(sources, np.cumsum(sizes) - sizes))
        return self._assemble(pairs, False) | {"is_positive": is_positive}, sources

    def encode_chunk(self, batch: Batch, layout: Layout) -> Encoded:
        states = self.states(batch, layout, layout.starts).to(self.dtype)
        with torch.autocast(states.device.type, enabled=False):  # in bf16, close scores would tie
            return Encoded(full_precision(self.head(states)))

    def _own_scores(self, vectors: torch.Tensor, labels: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return torch.arange(len(vectors)), labels["is_positive"], vectors[:, 0]

    def _score(self, queries: list[str], passages: list[tuple[str, str]], owners: list[int]) -> torch.Tensor:
        scores = []
        for start in range(0, len(queries), PASSAGES_AT_ONCE):
            part = slice(start, start + PASSAGES_AT_ONCE)
            texts, titles = zip(*(passages[owner] for owner in owners[part]), strict=True)
            scores.append(self._infer(self._pair_windows(queries[part], texts, titles))[:, 0])
        return torch.cat(scores)
