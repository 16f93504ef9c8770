"""A sequence classifier whose head `MonoBertRanker` does not know, run through its own forward."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.kernels import inference_autocast
from ..modeling_cocondenser.layout import cut_chunks
from ..modeling_cocondenser.loading import load_stock
from ..modeling_cocondenser.modeling_monobert import refuse_many_labels
from ..modeling_cocondenser.settings import Settings
from ..modeling_cocondenser.source import Source
from ..modeling_cocondenser.text import TextFormat

CHUNK_TOKENS = 4096


class StockCrossEncoder(torch.nn.Module):
    is_bi_encoder = False
    precision = "fp32"

    def __init__(self, classifier: Any, tokenizer: Any) -> None:
        super().__init__()
        self.classifier, self.tokenizer = classifier, tokenizer
        length = min(tokenizer.model_max_length, getattr(classifier.config, "max_position_embeddings", 512))
        self.settings = Settings(passage_max_length=length, temperature=1.0)
        self.text = TextFormat(tokenizer, self.settings)

    @classmethod
    def from_backbone(cls, name: str) -> "StockCrossEncoder":
        source = Source(name, {})
        refuse_many_labels(name, source.config)
        classifier, missing, _ = load_stock(AutoModelForSequenceClassification, name, source.config, keep_pooler=True)
        if missing:
            raise InputError(f"{name} lacks {', '.join(sorted(missing))}.")
        return cls(classifier, source.tokenizer).eval()

    @torch.no_grad()
    def score(
        self, queries: Sequence[str], passages: Sequence[str], titles: Sequence[str] | None = None
    ) -> torch.Tensor:
        joined = list(map(self.text.passage_text, passages, titles or [""] * len(passages)))
        pairs = self.tokenizer(list(queries), joined, truncation=True, max_length=self.settings.passage_max_length)
        lengths, scores = np.array(list(map(len, pairs["input_ids"]))), torch.empty(len(joined))
        for rows in cut_chunks(np.arange(len(joined))[:, None], lengths, CHUNK_TOKENS):
            chunk = {name: [values[row] for row in rows] for name, values in pairs.items()}
            inputs = self.tokenizer.pad(chunk, return_tensors="pt").to(self.classifier.device)
            with inference_autocast(self.classifier.device, self.precision):
                logits = self.classifier(**inputs).logits.float().cpu()
            scores[rows] = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
        return scores
