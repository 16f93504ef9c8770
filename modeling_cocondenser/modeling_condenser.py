"""Condenser (Gao and Callan, 2021) and coCondenser (Gao and Callan, 2022)."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from .base import Batch
from .errors import InputError
from .layout import Layout
from .losses import contrastive_losses
from .modeling_masked import MaskedModel, MaskedStates, PretrainingOutput
from .runner import run_layers


class CondenserForPretraining(MaskedModel):
    """A head predicts masked tokens from early states, so later layers can help it only through [CLS]."""

    head_name = "condenser_head"
    released_head_files = ("model.pt",)
    label_names_by_term = {"head_mlm_loss": "labels"}

    def _build(self) -> None:
        depth = self.config.num_hidden_layers
        if self.settings.skip_from is None:
            self.settings.skip_from = depth // 2
        if not 0 <= self.settings.skip_from < depth:
            raise InputError(
                f"skip_from={self.settings.skip_from}, but the encoder has {depth} layers; choose 0 to {depth - 1}."
            )

    def head_losses(self, batch: Batch, layout: Layout, encoded: MaskedStates) -> dict[str, torch.Tensor]:
        late_cls, early_tokens = encoded.cls, encoded.early
        if early_tokens is None or not len(encoded.labels):
            return {}
        if self.config.model_type == "modernbert":  # its layers hand on states that are not normalised
            early_tokens = functional.layer_norm(early_tokens, early_tokens.shape[-1:])
        head_input = early_tokens.index_copy(0, layout.tensor(layout.starts), late_cls.to(early_tokens.dtype))
        hidden = run_layers(self.condenser_head, head_input, layout, encoded.positions, self.recompute_layers)
        return {"head_mlm_loss": self.mlm_loss(hidden, encoded.labels)}

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, labels: torch.Tensor | None = None
    ) -> PretrainingOutput:
        return self._output(input_ids, attention_mask=attention_mask, labels=labels)


class CoCondenserForPretraining(CondenserForPretraining):
    """Condenser, plus a contrastive loss that draws two spans of one document together."""

    batch_label_names = ("keys",)

    def batch_losses(self, vectors: torch.Tensor, labels: Batch) -> Iterator[tuple[str, torch.Tensor]]:
        spans, keys = torch.arange(len(vectors)), labels["keys"]
        partners = spans ^ 1
        # A span's own key is relevant to it, which leaves itself and copies of its document out of its negatives.
        parts = contrastive_losses(vectors, spans, spans, partners, keys, keys[:, None], self.settings.temperature)
        return (("contrastive_loss", part) for part in parts)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        keys: torch.Tensor | None = None,
    ) -> PretrainingOutput:
        """Rows 2i and 2i+1 are spans of one document. Rows with equal `keys` are not each other's negatives."""
        if keys is None and labels is not None:
            keys = torch.arange(len(input_ids)) // 2
        if keys is not None and len(input_ids) % 2:
            raise InputError(f"coCondenser reads pairs of spans, but the batch has {len(input_ids)} rows.")
        return self._output(input_ids, attention_mask=attention_mask, labels=labels, keys=keys)
