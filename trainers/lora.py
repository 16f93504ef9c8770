"""LoRA through PEFT. Each side has a backbone object of its own, so no adapter is ever switched on or off."""

from typing import Any

import torch
from torch import nn

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.kernels import dropout
from ..modeling_cocondenser.products import weighted

ADAPTER = "default"
# The attention projections' names, by the ending that tells a family apart.
PROJECTIONS = (
    {"query": "attention.self.query", "value": "attention.self.value", "output": "attention.output.dense"},
    {"query": "attention.self.query_proj", "value": "attention.self.value_proj", "output": "attention.output.dense"},
    {"query": "attention.q_lin", "value": "attention.v_lin", "output": "attention.out_lin"},
    {"query": "attention.attn.q", "value": "attention.attn.v", "output": "attention.attn.o"},
    {"query": "attn.Wqkv", "value": "attn.Wqkv", "output": "attn.Wo"},
)


class _FastLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return weighted(input, self.weight, self.bias)


class _FastDropout(nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p if self.training else 0.0)


def projection_names(backbone: Any) -> dict[str, str]:
    modules = [name for name, _ in backbone.named_modules()]
    for names in PROJECTIONS:
        if any(module.endswith(names["query"]) for module in modules):
            return names
    raise InputError(f"LoRA does not know the attention layers of {backbone.config.model_type!r}; use --tuning full.")


def lora_layers(backbone: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in backbone.named_modules() if hasattr(module, "lora_A")}


def add_lora(backbone: Any, targets: list[str], rank: int, alpha: float, rate: float) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=rate, target_modules=sorted(set(targets)))  # type: ignore[arg-type]
    inject_adapter_in_model(config, backbone, ADAPTER)
    for layer in lora_layers(backbone).values():
        nn.init.normal_(layer.lora_A[ADAPTER].weight, std=0.02)
        layer.lora_dropout[ADAPTER] = _FastDropout(rate)
        for linear in (layer.base_layer, layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]):
            linear.__class__ = _FastLinear


def share_lora(source: nn.Module, other: nn.Module, except_for: str | None) -> None:
    """Make `other` use the adapters of `source`, but for the projection that each keeps to itself."""
    for (name, own), theirs in zip(lora_layers(source).items(), lora_layers(other).values(), strict=True):
        if not (except_for and name.endswith(except_for)):
            theirs.lora_A, theirs.lora_B = own.lora_A, own.lora_B


def merge_lora(backbone: Any) -> None:
    for name, layer in lora_layers(backbone).items():
        layer.merge()
        layer.base_layer.__class__ = nn.Linear
        backbone.set_submodule(name, layer.base_layer)
    vars(backbone).pop("peft_config", None)
