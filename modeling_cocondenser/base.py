"""What every model shares: its settings and tokenizer, saving and loading, and its contract with the cache."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from .errors import InputError
from .kernels import inference_autocast
from .layout import Layout, cut_chunks
from .loading import HUB_OPTIONS, load_tokenizer, quiet_transformers
from .runner import first_position, is_bert_shaped
from .settings import Settings, override
from .text import TextFormat

logger = logging.getLogger(__name__)

Batch = Mapping[str, torch.Tensor]


@dataclass
class Encoded:
    """What the encoder made of one chunk. Models subclass it to carry what their heads need."""

    vectors: torch.Tensor  # (chunk rows, dimension), in the layout's order


def bare_config(config: Any) -> Any:
    """A copy that builds the stock backbone, and never remote code."""
    bare = copy.deepcopy(config)
    for name in ("auto_map", "cocondenser"):
        vars(bare).pop(name, None)
    return bare


class BackboneConfig(PreTrainedConfig):
    """Stands for whichever stock config a model's backbone has."""


class _AnyName(str):
    def __ne__(self, other: object) -> bool:
        return False


# transformers 5.17 loads remote code only if its config class is named like the folder's, and ours take any.
BackboneConfig.__name__ = _AnyName(BackboneConfig.__name__)


class ChunkedModel(PreTrainedModel):
    """A model whose loss is described chunk by chunk, so that a gradient cache can train it.

    A batch is a mapping of right-padded host tensors. Its loss is the weighted sum of `chunk_losses`, each
    divided by its whole-batch count, plus the `batch_losses` over all rows' vectors.
    """

    config_class: Any = BackboneConfig
    _auto_class = "AutoModel"
    _supports_sdpa = True
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False

    # The per-row entries of a batch that `batch_losses` reads. Empty when there is no batch loss.
    batch_label_names: tuple[str, ...] = ()

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.settings = Settings.from_dict(getattr(config, "cocondenser", None) or {})
        self.tokenizer: Any = None
        self.recompute_layers = False
        self.revision: str | None = None  # the Hub commit that it was loaded from
        self.precision = "fp32"  # of inference; `retrieval.with_precision` makes a copy with another
        self.tuning: Any = None  # set by `trainers.tune` while only a part of the model is trained

    @property
    def encoder(self) -> Any:
        """The stock backbone that reads passages."""
        raise NotImplementedError

    def encode_chunk(self, batch: Batch, layout: Layout) -> Encoded:
        raise NotImplementedError

    def chunk_losses(self, batch: Batch, layout: Layout, encoded: Any) -> dict[str, torch.Tensor]:
        """Each per-example loss, summed over the chunk."""
        return {}

    def loss_counts(self, batch: Batch) -> dict[str, int]:
        """The number of terms that each of the `chunk_losses` has in this batch."""
        return {}

    def loss_weight(self, name: str) -> float:
        return 1.0

    def batch_losses(self, vectors: torch.Tensor, labels: Batch) -> Iterator[tuple[str, torch.Tensor]]:
        """Named parts of the losses over the rows of all processes. They may use `batch_parameters` alone.

        `labels` stay on the host, so that indices can be worked out from them without waiting for the device.
        """
        return iter(())

    def batch_parameters(self) -> list[torch.nn.Parameter]:
        return []

    def is_fixed(self, batch: Batch, layout: Layout) -> bool:
        """Whether no trained parameter acts on this chunk, which then has no graph to keep."""
        return False

    def row_groups(self, batch: Batch) -> list[np.ndarray]:
        """Sets of rows that may share chunks, each shaped (groups, rows that must share one)."""
        return [np.arange(len(batch["input_ids"]))[:, None]]

    def plan_chunks(self, batch: Batch, token_budget: int) -> list[Layout]:
        is_token = batch["attention_mask"].numpy().astype(bool)
        if not is_token[:, 0].all() or (is_token[:, 1:] > is_token[:, :-1]).any():
            raise InputError("Rows must be padded on the right and hold at least one token.")
        lengths, padding, device = is_token.sum(axis=1), self._block_padding(), self.device
        return [
            Layout(rows, lengths, padding, device)
            for groups in self.row_groups(batch)
            for rows in cut_chunks(groups, lengths, token_budget)
        ]

    def _block_padding(self) -> int:
        """The padding, in tokens, that costs about as much as running one more block."""
        config = self.encoder.config
        if self.device.type != "cpu":
            return max(512, 2**29 // config.hidden_size**2) * (1 if is_bert_shaped(config) else 4)
        return max(16, 2**21 // config.hidden_size**2) if is_bert_shaped(config) else 256

    def _inference_tokens(self) -> int:
        """Tokens per chunk when no graph is kept. On a CPU, a chunk's states should stay in the processor's cache."""
        return max(1024, 2**19 // self.encoder.config.hidden_size) if self.device.type == "cpu" else 2**15

    @contextmanager
    def inferring(self) -> Iterator[None]:
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.training = False
        try:
            with torch.no_grad(), inference_autocast(self.device, self.precision):
                yield
        finally:
            for module in training:
                module.training = True

    def graph_bytes_per_token(self, width: int) -> int:
        """An upper estimate of what the encoder's graph holds per token, in rows of `width` tokens."""
        config = self.encoder.config
        inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
        is_halved = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        layer = 30 * config.hidden_size + 4 * inner if is_halved else 36 * config.hidden_size + 8 * inner
        is_fused = self.device.type == "cuda" and is_bert_shaped(config)  # keeps its output, and not the scores
        layer += 4 * config.hidden_size if is_fused else 9 * config.num_attention_heads * width
        if not is_bert_shaped(config):
            layer *= 2
        if self.recompute_layers:
            return layer + 4 * config.hidden_size * config.num_hidden_layers
        return layer * config.num_hidden_layers + 16 * config.hidden_size

    def plain_losses(self, batch: Batch, token_budget: int = 2**40) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """The loss terms (and their weighted sum, `loss`) under plain autograd, and the rows' vectors."""
        batch = {name: tensor.cpu() for name, tensor in batch.items()}
        counts = self.loss_counts(batch)
        terms = {name: torch.zeros((), device=self.device) for name in counts}
        layouts, parts = self.plan_chunks(batch, token_budget), []
        for layout in layouts:
            encoded = self.encode_chunk(batch, layout)
            parts.append(encoded.vectors)
            for name, total in (self.chunk_losses(batch, layout, encoded) if counts else {}).items():
                terms[name] = terms[name] + total / counts[name]
        vectors = in_batch_order(parts, layouts)
        if self.batch_label_names and all(name in batch for name in self.batch_label_names):
            labels = {name: batch[name] for name in self.batch_label_names}
            for name, part in self.batch_losses(vectors, labels):
                terms[name] = terms.get(name, 0) + part
        if terms:
            terms["loss"] = torch.stack([self.loss_weight(name) * term for name, term in terms.items()]).sum()
        return terms, vectors

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        encoders = [module for module in self.modules() if type(module) is type(self.encoder)]
        if not self.encoder.supports_gradient_checkpointing:
            logger.warning("%s has no activation checkpointing; chunks bound its memory.", type(self.encoder).__name__)
            return
        self.recompute_layers = True
        for encoder in encoders:
            if not is_bert_shaped(encoder.config):
                enable = getattr(encoder, "activation_checkpointing_enable", None)
                (enable or encoder.gradient_checkpointing_enable)({"use_reentrant": False})

    # The name that transformers' Trainer called before it was renamed.
    gradient_checkpointing_enable = activation_checkpointing_enable

    @cached_property
    def text(self) -> TextFormat:
        if self.tokenizer is None:
            raise InputError("This model was built from a config alone; set `model.tokenizer` first.")
        return TextFormat(self.tokenizer, self.settings)

    @property
    def position_limit(self) -> int:
        """The most tokens that the backbone can read at once."""
        return getattr(self.encoder.config, "max_position_embeddings", 512) - first_position(self.encoder)

    def configure(self, **overrides: Any) -> None:
        """Change settings that leave the model's shape as it is."""
        self.settings = Settings.from_dict(override(asdict(self.settings), overrides))
        self.__dict__.pop("text", None)

    def _finish(self, tokenizer: Any, name: Any, overrides: Mapping[str, Any]) -> Self:
        """The last step of `from_backbone`: check the lengths against the position table."""
        for length in ("query_max_length", "passage_max_length"):
            if overrides.get(length, 0) > self.position_limit:
                raise InputError(
                    f"A length of {overrides[length]} is past the {self.position_limit} that {name} reads."
                )
            setattr(self.settings, length, min(getattr(self.settings, length), self.position_limit))
        self.tokenizer = tokenizer
        self.name_or_path = self.config.name_or_path = str(name)
        return self.eval()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        hub = {option: kwargs[option] for option in HUB_OPTIONS if kwargs.get(option) is not None}
        if not isinstance(kwargs.get("config"), PreTrainedConfig) and cls.config_class is BackboneConfig:
            kwargs["config"] = AutoConfig.from_pretrained(kwargs.get("config") or name, trust_remote_code=False, **hub)
        wants_report = kwargs.pop("output_loading_info", False)
        with quiet_transformers():
            model, report = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        if report["missing_keys"] or model.config.architectures != [cls.__name__]:
            raise InputError(f"{name} is not a complete saved {cls.__name__}; use {cls.__name__}.from_backbone.")
        model.tokenizer = load_tokenizer(name, config=bare_config(model.encoder.config), **hub)
        return (model, report) if wants_report else model

    def stored_weights(self) -> dict[str, torch.Tensor]:
        """The tensors as they are saved: tied ones once, and the backbone's under their stock names."""
        tied = self.all_tied_weights_keys
        prefix = f"{self.base_model_prefix}."
        return {name.removeprefix(prefix): tensor for name, tensor in self.state_dict().items() if name not in tied}

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if self.tuning is not None:
            return self.tuning.merged(self).save_pretrained(save_directory, *args, **kwargs)
        self.config.cocondenser = asdict(self.settings)
        kwargs |= {"state_dict": self.stored_weights(), "save_original_format": False}
        with quiet_transformers():
            super().save_pretrained(save_directory, *args, **kwargs)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(save_directory)
            self._save_for_other_loaders(Path(save_directory))

    def _save_for_other_loaders(self, folder: Path) -> None:
        pass


def in_batch_order(parts: list[torch.Tensor], layouts: list[Layout]) -> torch.Tensor:
    order = np.argsort(np.concatenate([layout.rows for layout in layouts]))
    return torch.cat(parts)[layouts[0].tensor(order)]
