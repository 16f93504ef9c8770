"""Token ids to hidden states, for training and inference alike.

BERT-shaped layers are run through their stock submodules, so weights keep their names and adapters
apply. Other backbones run their own forward on each block.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .kernels import add_and_normalise, attention, dropout, shared_input
from .layout import Layout, Reads, Rectangle
from .products import linear

BERT_SHAPED = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


class LayerParts(NamedTuple):
    heads: int
    query: nn.Module
    key: nn.Module
    value: nn.Module
    attention_dropout: nn.Dropout
    mix: nn.Module
    mix_dropout: nn.Dropout | None
    mix_norm: nn.Module
    expand: nn.Module
    activation: Callable[[torch.Tensor], torch.Tensor]
    contract: nn.Module
    output_dropout: nn.Dropout
    output_norm: nn.Module


class VirtualTokens(NamedTuple):
    prompt: torch.Tensor | None = None  # (tokens, embedding size): word embeddings that come before [CLS]
    # (layers, tokens, hidden): rows put before each layer's input to give keys and values; or, at twice
    # the width, the keys and values themselves.
    prefix: torch.Tensor | None = None


NO_VIRTUAL_TOKENS = VirtualTokens()


def layer_parts(layer: Any) -> LayerParts:
    if hasattr(layer, "ffn"):  # DistilBERT
        own, ffn = layer.attention, layer.ffn
        return LayerParts(
            *(own.n_heads, own.q_lin, own.k_lin, own.v_lin, own.dropout),
            *(own.out_lin, None, layer.sa_layer_norm),
            *(ffn.lin1, ffn.activation, ffn.lin2, ffn.dropout, layer.output_layer_norm),
        )
    own, mix, inner, output = layer.attention.self, layer.attention.output, layer.intermediate, layer.output
    return LayerParts(
        *(own.num_attention_heads, own.query, own.key, own.value, own.dropout),
        *(mix.dense, mix.dropout, mix.LayerNorm),
        *(inner.dense, inner.intermediate_act_fn, output.dense, output.dropout, output.LayerNorm),
    )


def _rate(module: nn.Dropout | None) -> float:
    return module.p if module is not None and module.training else 0.0


def run_layer(
    layer: nn.Module,
    hidden: torch.Tensor,
    layout: Any,
    reads: Reads | None = None,
    query_stream: torch.Tensor | None = None,
    visible: torch.Tensor | None = None,
    prefix: torch.Tensor | None = None,
) -> torch.Tensor:
    """One layer over flat (tokens, hidden) states. With `reads`, only those positions come out.

    Queries and the residual come from `query_stream` when there is one. `visible` (tokens, longest row)
    says which keys each token may see, in place of the padding mask.
    """
    parts = layer_parts(layer)
    residual = hidden if query_stream is None else query_stream
    if reads:
        residual = residual.index_select(0, reads.positions)
    content = shared_input(hidden)
    queries = linear(parts.query, content if residual is hidden else residual)
    if reads:
        queries = queries.index_select(0, reads.sources)

    def by_head(flat: torch.Tensor, widths: list[int] | None = None) -> list[torch.Tensor]:
        return [block.transpose(1, 2) for block in layout.split(flat.unflatten(1, (parts.heads, -1)), widths)]

    if visible is None:
        masks = [None if block.is_token is None else block.is_token[:, None, None] for block in layout.blocks]
    else:
        masks = [block[:, None, :, : block.shape[1]] for block in layout.split(visible)]
    keys, values = by_head(linear(parts.key, content)), by_head(linear(parts.value, content))
    if prefix is not None:
        is_projected = prefix.shape[1] != hidden.shape[1]
        leading = prefix.chunk(2, dim=1) if is_projected else (parts.key(prefix), parts.value(prefix))
        keys, values = (
            [_lead_with(rows, block) for block in own] for rows, own in zip(leading, (keys, values), strict=True)
        )
        masks = [None if mask is None else functional.pad(mask, (len(prefix), 0), value=True) for mask in masks]
    blocks = zip(by_head(queries, reads.widths if reads else None), keys, values, masks, strict=True)
    rate = _rate(parts.attention_dropout)
    context = _join([attention(*block, rate).transpose(1, 2) for block in blocks]).flatten(1)
    if reads:
        context = context.index_select(0, reads.slots)

    mixed = add_and_normalise(parts.mix_norm, residual, linear(parts.mix, context), _rate(parts.mix_dropout))
    output = linear(parts.contract, parts.activation(linear(parts.expand, mixed)))
    return add_and_normalise(parts.output_norm, mixed, output, _rate(parts.output_dropout))


def _lead_with(rows: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """Put (tokens, hidden) before each row of (rows, heads, positions, size)."""
    by_head = rows.unflatten(1, (block.shape[1], -1)).transpose(0, 1).to(block.dtype)
    return torch.cat([by_head.expand(block.shape[0], -1, -1, -1), block], dim=2)


def _join(blocks: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([block.flatten(0, 1) for block in blocks]) if len(blocks) > 1 else blocks[0].flatten(0, 1)


def run_layers(
    layers: Sequence[nn.Module] | nn.ModuleList,
    hidden: torch.Tensor,
    layout: Layout,
    positions: np.ndarray | None = None,
    recompute: bool = False,
    prefixes: torch.Tensor | None = None,
) -> torch.Tensor:
    """A stack of layers, the last of which computes only `positions`. `recompute` checkpoints each layer."""
    for depth, layer in enumerate(layers, start=1):
        reads = layout.reads(positions) if positions is not None and depth == len(layers) else None
        prefix = None if prefixes is None else prefixes[depth - 1]
        if recompute and torch.is_grad_enabled():
            hidden = checkpoint(run_layer, layer, hidden, layout, reads, prefix=prefix, use_reentrant=False)
        else:
            hidden = run_layer(layer, hidden, layout, reads, prefix=prefix)
    return hidden


def is_bert_shaped(config: Any) -> bool:
    absolute = getattr(config, "position_embedding_type", "absolute") == "absolute"
    return config.model_type in BERT_SHAPED and absolute and not getattr(config, "is_decoder", False)


def first_position(backbone: Any) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    return getattr(getattr(backbone, "embeddings", None), "padding_idx", -1) + 1


def embed(backbone: Any, token_ids: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The backbone's embedding block over flat token ids, all of token type 0."""
    if not is_bert_shaped(backbone.config):
        return _join([backbone.embeddings(input_ids=ids) for ids in layout.split(token_ids)])
    return _embed_words(backbone, backbone.get_input_embeddings()(token_ids), layout, None)


def _embed_words(backbone: Any, words: torch.Tensor, layout: Layout, types: torch.Tensor | None) -> torch.Tensor:
    block = backbone.embeddings
    if hasattr(block, "token_type_embeddings"):
        words = words + (block.token_type_embeddings.weight[0] if types is None else block.token_type_embeddings(types))
    hidden = words + block.position_embeddings(layout.tensor(layout.token_columns + first_position(backbone)))
    hidden = dropout(block.LayerNorm(hidden), _rate(block.dropout))
    return linear(backbone.embeddings_project, hidden) if hasattr(backbone, "embeddings_project") else hidden


def _layers(backbone: Any) -> list[nn.Module]:
    return list((backbone.transformer if hasattr(backbone, "transformer") else backbone.encoder).layer)


class States(NamedTuple):
    last: torch.Tensor  # (positions asked for, hidden)
    early: torch.Tensor | None  # (tokens, hidden)


def run_backbone(
    backbone: Any,
    token_ids: torch.Tensor,
    layout: Layout,
    positions: np.ndarray | None = None,
    early_layer: int | None = None,
    recompute: bool = False,
    virtual: VirtualTokens = NO_VIRTUAL_TOKENS,
    token_types: torch.Tensor | None = None,
) -> States:
    """The last layer's states at `positions` (default: all), and every state after `early_layer` layers.

    Positions count real tokens. Those from `layout.size` on are the prompt's, row by row.
    """
    words = backbone.get_input_embeddings()(token_ids)
    if virtual.prompt is not None:
        count = len(virtual.prompt)
        longer = layout.resized(layout.lengths + count, layout.widths + count)
        columns = longer.token_columns
        places = np.concatenate([np.flatnonzero(columns >= count), np.flatnonzero(columns < count)])
        sources = layout.tensor(np.argsort(places))
        words = torch.cat([words, virtual.prompt.repeat(len(layout.rows), 1)]).index_select(0, sources)
        if token_types is not None:
            token_types = functional.pad(token_types, (0, longer.size - layout.size))[sources]
        positions, layout = places[: layout.size] if positions is None else places[positions], longer
    if not is_bert_shaped(backbone.config):
        return _run_stock(backbone, words, token_types, layout, positions, early_layer)
    layers, split = _layers(backbone), early_layer or 0
    early = run_layers(layers[:split], _embed_words(backbone, words, layout, token_types), layout, None, recompute)
    last = run_layers(layers[split:], early, layout, positions, recompute, virtual.prefix)
    return States(last, None if early_layer is None else early)


def _run_stock(
    backbone: Any,
    words: torch.Tensor,
    types: torch.Tensor | None,
    layout: Layout,
    positions: np.ndarray | None,
    early_layer: int | None,
) -> States:
    extras = [{}] * len(layout.blocks) if types is None else [{"token_type_ids": t} for t in layout.split(types)]
    outputs = [
        backbone(
            inputs_embeds=rows,
            attention_mask=rows.new_ones(rows.shape[:2]).long() if block.is_token is None else block.is_token.long(),
            output_hidden_states=early_layer is not None,
            **extra,
        )
        for rows, block, extra in zip(layout.split(words), layout.blocks, extras, strict=True)
    ]
    last = _join([output.last_hidden_state for output in outputs])
    early = None if early_layer is None else _join([output.hidden_states[early_layer] for output in outputs])
    return States(last if positions is None else last.index_select(0, layout.tensor(positions)), early)


def run_padded(
    backbone: Any, input_ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor | None, virtual: VirtualTokens
) -> torch.Tensor:
    """The last layer's states for a padded batch, in plain torch, which exporters can trace."""
    inputs = {"input_ids": input_ids} | ({} if types is None else {"token_type_ids": types})
    count = 0 if virtual.prompt is None else len(virtual.prompt)
    if virtual.prompt is not None:
        words = backbone.get_input_embeddings()(inputs.pop("input_ids"))
        inputs = {name: functional.pad(value, (count, 0)) for name, value in inputs.items()}
        inputs["inputs_embeds"] = torch.cat([virtual.prompt.expand(words.shape[0], -1, -1), words], dim=1)
        mask = functional.pad(mask, (count, 0), value=1)
    if virtual.prefix is None:
        return backbone(**inputs, attention_mask=mask).last_hidden_state[:, count:]
    if not hasattr(backbone.embeddings, "token_type_embeddings"):
        inputs.pop("token_type_ids", None)
    hidden = backbone.embeddings(**{"input_ids": None} | inputs)
    hidden = (backbone.embeddings_project(hidden) if hasattr(backbone, "embeddings_project") else hidden).flatten(0, 1)
    rectangle = Rectangle(mask.bool())
    for depth, layer in enumerate(_layers(backbone)):
        hidden = run_layer(layer, hidden, rectangle, prefix=virtual.prefix[depth])
    return rectangle.split(hidden)[0][:, count:]


def mean_pool(hidden: torch.Tensor, layout: Layout) -> torch.Tensor:
    sums = [
        (states if block.is_token is None else states * block.is_token[..., None]).sum(dim=1)
        for states, block in zip(layout.split(hidden.float()), layout.blocks, strict=True)
    ]
    return torch.cat(sums) / layout.tensor(layout.lengths)[:, None]
