"""The dense retriever: one vector per text, scored by inner product."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from tqdm.auto import tqdm
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel
from transformers.utils import ModelOutput

from .base import Batch, Encoded, bare_config
from .embedder_files import write_embedder_files
from .errors import InputError
from .layout import Layout, cut_chunks
from .loading import (
    build_backbone,
    find_file,
    hub_commit,
    load_stock,
    model_class,
    own_class,
    report_unused,
    split_hub_options,
)
from .ranking import RankingModel, full_precision, side_of
from .runner import NO_VIRTUAL_TOKENS, VirtualTokens, mean_pool, run_backbone, run_padded
from .settings import Settings
from .source import Source
from .text import Side, TextFormat, Tokens, pad_rows

logger = logging.getLogger(__name__)

CHUNKS_PER_READ = 16  # reading vectors waits for the device


@dataclass
class RetrieverOutput(ModelOutput):
    loss: torch.Tensor | None = None
    last_hidden_state: torch.Tensor | None = None
    embeddings: torch.Tensor | None = None


class TextEncoder:
    """Encodes text with a model's backbone. Pre-training models use it too, for their probe."""

    settings: Settings
    text: TextFormat
    encoder: Any
    recompute_layers: bool

    def tower(self, side: Side) -> tuple[Any, nn.Linear | None]:
        """The backbone that reads this side, and the projection after it."""
        return self.encoder, None

    def virtual_tokens(self, side: Side) -> VirtualTokens:
        return NO_VIRTUAL_TOKENS

    @property
    def dimension(self) -> int:
        backbone, projection = self.tower("passage")
        return backbone.config.hidden_size if projection is None else projection.out_features

    def pool_chunk(self, token_ids: np.ndarray, layout: Layout, side: Side) -> torch.Tensor:
        backbone, projection = self.tower(side)
        positions = layout.starts if self.settings.pooling == "cls" else None
        ids, virtual = layout.tensor(token_ids), self.virtual_tokens(side)
        states = run_backbone(backbone, ids, layout, positions, recompute=self.recompute_layers, virtual=virtual)
        vectors = mean_pool(states.last, layout) if positions is None else states.last
        return vectors if projection is None else projection(vectors)

    def encode_tokens(
        self: Any, ids: Sequence[Any], side: Side = "passage", progress: bool = False, normalize: bool | None = None
    ) -> torch.Tensor:
        """Vectors for rows of token ids, in fp32 on the CPU. By default they are ready for inner products."""
        vectors = torch.empty(len(ids), self.dimension)
        lengths = np.fromiter(map(len, ids), dtype=np.int64, count=len(ids))
        device, padding = self.device, self._block_padding()
        with self.inferring(), tqdm(total=len(ids), desc="Encoding", unit=" texts", disable=not progress) as bar:
            chunks = cut_chunks(np.arange(len(ids))[:, None], lengths, self._inference_tokens())
            for start in range(0, len(chunks), CHUNKS_PER_READ):
                places, parts = [], []
                for rows in chunks[start : start + CHUNKS_PER_READ]:
                    layout = Layout(np.arange(len(rows)), lengths[rows], padding, device)
                    padded = pad_rows([ids[row] for row in rows], self.text.pad_id)["input_ids"]
                    parts.append(self.pool_chunk(layout.pack(padded), layout, side))
                    places.append(rows[layout.rows])
                    bar.update(len(rows))
                vectors[np.concatenate(places)] = torch.cat(parts).float().cpu()
        unit = self.settings.unit_scores if normalize is None else normalize
        return functional.normalize(vectors, out=vectors) if unit else vectors


class DenseRetriever(TextEncoder, RankingModel):
    """A bi-encoder whose two sides share one backbone. Start from any checkpoint with `from_backbone`."""

    base_model_prefix = "backbone"

    def _build(self, config: Any, backbone: Any) -> None:
        self.backbone = build_backbone(config) if backbone is None else backbone

    @property
    def encoder(self) -> Any:  # type: ignore[override]
        return self.backbone

    @classmethod
    def from_backbone(cls, name: Any, **options: Any) -> "DenseRetriever":
        """Start from a model of ours, a plain backbone, a sentence-transformers model or Tevatron's layouts.

        `options` are fields of `Settings`, and Hub options such as `revision`.
        """
        hub, _ = split_hub_options(options)
        if own := own_class(name, **hub):
            if not issubclass(own, DenseRetriever):
                raise InputError(f"{name} is a {own.__name__}, which has no single vector per text; use `rerank`.")
            return own.from_backbone(name, **options)
        if any(find_file(name, file, **hub) for file in ("query_model/config.json", "pooler_config.json")):
            return model_class("modeling_towers", "TowerRetriever").from_backbone(name, **options)
        source = Source(name, options)
        source.config.cocondenser = source.settings()
        backbone, _, unused = load_stock(AutoModel, name, bare_config(source.config), **hub)
        if not source.stored and not source.architecture.endswith(("ForMaskedLM", "ForPreTraining", "ForCotMAE")):
            report_unused(name, {key for key in unused if not key.startswith("cls.")})
        if source.architecture.endswith("ForSequenceClassification"):
            logger.warning("%s is a cross-encoder, whose vectors do not retrieve; `rerank` uses it as it is.", name)
        model = DenseRetriever(source.config, backbone)
        if model.settings.pooling == "cls" and type(source.config) not in MODEL_FOR_MASKED_LM_MAPPING:
            raise InputError(f"{name} is a {source.config.model_type!r} model, which has no [CLS]; use mean pooling.")
        model.revision = hub_commit(name, **hub)
        return model._finish(source.tokenizer, name, source.overrides)

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is DenseRetriever and "config" not in kwargs:
            own = own_class(name, **split_hub_options(kwargs)[0])
            if own and issubclass(own, cls):
                return own.from_pretrained(name, *args, **kwargs)
        return super().from_pretrained(name, *args, **kwargs)

    def encode_queries(self, texts: Sequence[str], progress: bool = False) -> torch.Tensor:
        """One fp32 row per query, in input order."""
        return self.encode_tokens(self.tokenize_queries(texts).ids, "query", progress, self.settings.normalize)

    def encode_passages(
        self, texts: Sequence[str], titles: Sequence[str] | None = None, progress: bool = False
    ) -> torch.Tensor:
        """One fp32 row per passage, in input order."""
        tokens = self.tokenize_passages(texts, titles)
        return self.encode_tokens(tokens.ids, "passage", progress, self.settings.normalize)

    def tokenize_queries(self, texts: Sequence[str]) -> Tokens:
        return self.text.queries(texts)

    def tokenize_passages(self, texts: Sequence[str], titles: Sequence[str] | None = None) -> Tokens:
        return self.text.passages(texts, titles)

    def split_passages(self, texts: Sequence[str], titles: Sequence[str] | None = None) -> list[list[str]]:
        return self.text.split_passages(texts, titles)

    def passage_fingerprint(self) -> str:
        """A digest of everything that decides a passage's vector, and of nothing on the query side."""
        if self.tuning is not None:
            return self.tuning.merged(self).passage_fingerprint()
        names = ("pooling", "unit_scores", "passage_max_length", "passage_prompt", "title_separator")
        vocabulary = sorted(self.text.backend.get_vocab().items())
        sample = self.text.pieces(["Mixed Case, accented café, 東京"])
        digest = hashlib.sha256(json.dumps([[getattr(self.settings, n) for n in names], vocabulary, sample]).encode())
        weights = [w for module in filter(None, self.tower("passage")) for _, w in sorted(module.named_parameters())]
        for weight in weights + [rows for rows in self.virtual_tokens("passage") if rows is not None]:
            digest.update(weight.detach().float().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        is_query: torch.Tensor | None = None,
        keys: torch.Tensor | None = None,
        relevant_keys: torch.Tensor | None = None,
        teacher_scores: torch.Tensor | None = None,
        side: Side = "passage",
        return_dict: bool | None = None,
    ) -> RetrieverOutput:
        """Embed tokenised text or, given `is_query`, take the loss of a training batch.

        In a training batch each query row is followed by its positive, then by its negatives. `keys` (rows)
        identifies passages, and those among a query's `relevant_keys` (rows, any number) are not its negatives.
        """
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if is_query is not None:
            keys = torch.arange(len(input_ids)) if keys is None else keys
            relevant_keys = keys[:, None] if relevant_keys is None else relevant_keys
            labels = {"is_query": is_query.bool(), "keys": keys, "relevant_keys": relevant_keys}
            labels |= {} if teacher_scores is None else {"teacher_scores": teacher_scores}
            terms, vectors = self.plain_losses({"input_ids": input_ids, "attention_mask": mask, **labels})
            return RetrieverOutput(loss=terms["loss"], embeddings=vectors)
        backbone, projection = self.tower(side)
        hidden = run_padded(backbone, input_ids, mask, token_type_ids, self.virtual_tokens(side))
        if self.settings.pooling == "cls":
            vectors = hidden[torch.arange(hidden.shape[0]), mask.long().argmax(dim=1)]
        else:
            vectors = (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        vectors = vectors if projection is None else projection(vectors)
        return RetrieverOutput(
            last_hidden_state=hidden, embeddings=functional.normalize(vectors) if self.settings.normalize else vectors
        )

    def encode_chunk(self, batch: Batch, layout: Layout) -> Encoded:
        side = side_of(batch, layout)
        return Encoded(scoring_vectors(self.pool_chunk(layout.pack(batch["input_ids"]), layout, side), self.settings))

    def _save_for_other_loaders(self, folder: Path) -> None:
        write_embedder_files(folder, self.text, self.dimension)


def scoring_vectors(pooled: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Pooled states as the loss compares them: in full precision, and of unit length under cosine."""
    vectors = full_precision(pooled)
    return functional.normalize(vectors) if settings.unit_scores else vectors
