"""Choosing what is trained: everything, one side, or a small module on a frozen backbone (Jung et al., 2022)."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.modeling_towers import TowerRetriever
from ..modeling_cocondenser.runner import is_bert_shaped
from ..modeling_cocondenser.towers import SIDES, Table, Towers
from .limits import check_tuning_name
from .lora import add_lora, merge_lora, projection_names, share_lora
from .virtual_tokens import Generated, like_word_embeddings, network

TWO_SIDED = ("ss-prefix", "ss-lora", "query-only")


@dataclass(frozen=True)
class TuningOptions:
    untied: bool = False  # two encoders under full tuning
    virtual_tokens: int = 10
    direct_prompt: bool = False  # train a prompt's vectors themselves, and no network that makes them
    key_value_prefix: bool = False  # Li and Liang's form: keys and values, and not the rows that give them
    lora_rank: int = 16
    lora_alpha: float = 16.0
    lora_dropout: float = 0.1
    lora_per_side: str = "value"  # the attention projection that has an adapter for each side under ss-lora

    def __post_init__(self) -> None:
        if min(self.virtual_tokens, self.lora_rank) < 1 or not self.lora_alpha > 0 or not 0 <= self.lora_dropout < 1:
            raise InputError("virtual_tokens, lora_rank and lora_alpha must be above 0, and lora_dropout below 1.")
        if self.lora_per_side not in ("query", "value"):
            raise InputError(f"lora_per_side={self.lora_per_side!r} is not supported; choose value or query.")


@dataclass(frozen=True)
class Tuning:
    """Marks a model of which only a part is trained."""

    name: str
    options: TuningOptions

    def merged(self, model: Any) -> Any:
        """A copy that stands alone: LoRA is merged into the weights, and prompts and prefixes are plain tables."""
        backbones = list(model.encoders.values()) if isinstance(model, Towers) else [model.encoder]
        # Copied one by one, because two sides may share frozen weights that are about to differ.
        copies = {id(backbone): copy.deepcopy(backbone) for backbone in backbones}
        for backbone in copies.values():
            merge_lora(backbone)
        merged = copy.deepcopy(model, copies | {id(model.tokenizer): model.tokenizer})
        if isinstance(merged, Towers):
            with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
                merged.virtual.update(
                    {name: Table(made().contiguous().clone()) for name, made in merged.virtual.items()}
                )
            merged.fixed_passages = False
        merged.tuning = None
        return merged.requires_grad_().train(model.training)


def check_tunings(model: Any, names: list[str], options: TuningOptions) -> None:
    """Refuse a sequence of tunings that this model cannot take."""
    present = {name.rpartition("_")[2] for name in getattr(model, "virtual", ())}
    for name in names:
        kind = name.removeprefix("ss-")
        check_tuning_name(name)
        if not model.is_bi_encoder and (name in TWO_SIDED or options.untied):
            raise InputError("monoBERT reads query and passage together, so its sides cannot be tuned apart.")
        if options.untied and name != "full":
            raise InputError("--untied goes with --tuning full; ss-lora and ss-prefix give each side its own module.")
        if kind in present:
            raise InputError(f"The model already has a {kind}; add another kind of module, or use --tuning full.")
        if kind == "prefix" and not is_bert_shaped(model.encoder.config):
            raise InputError(f"Prefixes need BERT's layers, which {model.encoder.config.model_type!r} lacks; use lora.")
        if kind == "prompt" and options.virtual_tokens > model.position_limit // 2:
            raise InputError(f"virtual_tokens={options.virtual_tokens} would take up most of the model's positions.")
        if "lora" in kind and (found := projection_names(model.encoder))["query"] == found["value"] and kind != name:
            raise InputError(f"{model.encoder.config.model_type!r} fuses queries and values, so ss-lora cannot apply.")
        present |= {kind} & {"prompt", "prefix"}


def tune(model: Any, name: str, **options: Any) -> Any:
    """Prepare `model` for training, and return the model to use from then on. `options` are `TuningOptions`.

    A module from an earlier call stays active, and is frozen. `save_pretrained` writes a merged model.
    """
    settings = TuningOptions(**options)
    check_tunings(model, [name], settings)
    if model.tuning is not None:
        model = model.tuning.merged(model)
    if not isinstance(model, Towers) and (settings.untied or name not in ("full", "lora", "lora-dense")):
        model = TowerRetriever.around(model)
    if settings.untied or name in ("query-only", "ss-lora"):
        _give_queries_a_backbone(model, share_weights=name == "ss-lora")
    if name == "full":
        return model

    model.requires_grad_(False)
    if name == "query-only":
        model.backbone_for("query").requires_grad_()
        model.fixed_passages = True
    elif "lora" in name:
        _add_adapters(model, name, settings)
    else:
        _add_virtual_tokens(model, name, settings)
    for parameter in model.head_parameters(queries_only=name == "query-only"):
        parameter.requires_grad_()
    model.tuning = Tuning(name, settings)
    return model.to(model.encoder.device).train(model.training)


def _give_queries_a_backbone(model: Towers, share_weights: bool) -> None:
    if model.config.shared_encoder:
        shared = {id(weight): weight for weight in model.encoder.parameters() if share_weights}
        model.encoders["query"] = copy.deepcopy(model.encoder, shared)
        model.config.shared_encoder = False


def _add_adapters(model: Any, name: str, options: TuningOptions) -> None:
    names = projection_names(model.encoder)
    targets = [names["query"], names["value"], *[names["output"]] * (name == "lora-dense")]
    first, *others = model.encoders.values() if isinstance(model, Towers) else [model.encoder]
    for backbone in (first, *others):
        add_lora(backbone, targets, options.lora_rank, options.lora_alpha, options.lora_dropout)
    for other in others:
        share_lora(first, other, except_for=names[options.lora_per_side] if name == "ss-lora" else None)


def _add_virtual_tokens(model: Towers, name: str, options: TuningOptions) -> None:
    config, words = model.encoder.config, model.encoder.get_input_embeddings()
    size = words.embedding_dim if name == "prompt" else config.hidden_size
    source = nn.Parameter(like_word_embeddings(words, options.virtual_tokens, size))
    added: dict[str, nn.Module]
    if name == "prompt":
        added = {name: Table(source.data) if options.direct_prompt else Generated(source, [network(size, size)])}
    else:
        layers = config.num_hidden_layers
        outputs = layers * size * (2 if options.key_value_prefix else 1)
        common = network(size, outputs)
        if name == "prefix":
            added = {name: Generated(source, [common], layers)}
        else:
            added = {f"{side}_prefix": Generated(source, [common, network(size, outputs)], layers) for side in SIDES}
    model.virtual.update(added)
    shapes = {key: list(made().shape) for key, made in added.items()}
    model.config.virtual_shapes = (model.config.virtual_shapes or {}) | shapes
    lengths = ("query_max_length", "passage_max_length")
    model.configure(**{length: min(getattr(model.settings, length), model.position_limit) for length in lengths})
