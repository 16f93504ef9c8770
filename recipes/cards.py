"""A saved model's card, written again with what became known after training."""

import os
from pathlib import Path
from typing import Any

from ..model_cards import STARTING_MODEL, THIS_MODEL
from ..model_cards.card import is_users_own, save_card
from ..model_cards.files import CARD, read_model_config
from ..model_cards.lineage import Lineage, Results
from ..model_cards.privacy import hub_repository
from ..modeling_cocondenser import InputError
from .usage import check_card


def update_card(
    folder: str | os.PathLike[str],
    *,
    evaluate: str | os.PathLike[str] | None = None,
    evaluate_name: str | None = None,
    split: str = "test",
    baseline: str | os.PathLike[str] | None = None,
    license: str | None = None,
    data_name: str | None = None,
    data_terms: str | None = None,
) -> Path:
    """Record a licence, the data's name and terms, or results on the collection `evaluate`. Returns the card's path.

    Results stand beside BM25's and those of `baseline`, by default the Hub model that training started from.
    """
    check_card(evaluate, evaluate_name, baseline)
    path = Path(folder)
    read_model_config(path)
    lineage = Lineage.read(path)
    lineage.amend(license, data_name, data_terms)
    if is_users_own(path) and (evaluate or data_name or data_terms):
        raise InputError(f"{path / CARD} was written or edited by hand; move it away to have a new card made.")
    if evaluate is not None:
        results = _measure(path, lineage, evaluate, evaluate_name or hub_repository(evaluate), split, baseline)
        lineage.results = [results, *(earlier for earlier in lineage.results if earlier.data != results.data)]
    save_card(path, lineage)
    return path / CARD


def _measure(folder: Path, lineage: Lineage, data: Any, name: str | None, split: str, baseline: Any) -> Results:
    if not name:
        raise InputError("A card holds no local path, so name the collection with --evaluate-name.")
    from .. import retrieval
    from ..modeling_cocondenser import DenseRetriever  # only results need torch

    systems: dict[str, Any] = {THIS_MODEL: folder}
    if baseline is not None:
        systems[hub_repository(baseline) or STARTING_MODEL] = baseline
    elif start := next((stage for stage in lineage.stages if stage.base_model), None):
        model = DenseRetriever.from_backbone(start.base_model, revision=start.options.get("revision"))
        systems[str(start.base_model)] = model
    systems["BM25"] = "bm25"
    evaluations = {system: retrieval.evaluate(model, data, split) for system, model in systems.items()}
    own = evaluations[THIS_MODEL]
    note = f"{own.queries:,} queries over {own.settings['documents']:,} documents."
    return Results.of(f"{name}, {split} split", note, {system: found.metrics for system, found in evaluations.items()})
