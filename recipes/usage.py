"""The mistakes that a job's options show by themselves. The commands look for them before they import torch."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..model_cards import CARD_OPTIONS, check_license
from ..modeling_cocondenser import InputError, Settings
from ..trainers.limits import check_ranges, refuse_unsupported_values
from .declared import declared
from .options import flag, merged, options_of, options_of_all, read_config, refuse_unknown, typed
from .plans import OBJECTIVES, Design, Plan, tunings_of

Config = str | os.PathLike[str] | None

DATA_OPTIONS = {"streaming": bool, "document_length": int, "hold_out": bool}
PASSAGE_SETTINGS = ("pooling", "similarity", "normalize", "passage_max_length", "passage_prompt", "title_separator")
PROTOCOL_PRESET = "protocol-semi-siamese"


def check_pretraining(
    config: Config, general_corpus: Any, given: Mapping[str, Any], samplers: Mapping[str, Any] = OBJECTIVES
) -> None:
    """`samplers` has each objective's sampler, or its name."""
    configured = read_config(config)
    if not configured.pop("first_stage", None) and general_corpus is not None:
        raise InputError(
            "--general-corpus is for a config with two stages, such as condenser-then-cocondenser-msmarco."
        )
    options = merged(configured, given)
    if (objective := typed("objective", options.get("objective", "cocondenser"), str)) not in samplers:
        raise InputError(f"--objective {objective} is unknown; choose from {', '.join(samplers)}.")
    if isinstance(sampler := samplers[objective], str):
        sampler = declared("..corpora.samplers", sampler)
    own = ("objective", "revision", "paper_corpus", "any_corpus", *DATA_OPTIONS)
    _check_training(options, [sampler], own, f"the {objective} objective")


def finetuning_options(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    options = merged(read_config(config), given)
    options = _ranker_options(options, Plan, ("ranker", "tuning", "teacher", "revision"), "finetune")
    options = {"loss": "distill" if "teacher" in options else "contrastive"} | options
    if "teacher" in options and options["loss"] != "distill":
        raise InputError(f"--teacher has no effect with --loss {options['loss']}; leave one out.")
    changed = [name for name in PASSAGE_SETTINGS if name in options]
    if tunings_of(options.get("tuning", "full")) == ["query-only"] and changed:
        raise InputError(f"Setting {changed[0]} would change the passage vectors that query-only keeps.")
    check_rounds(options)
    return options


def check_rounds(options: Mapping[str, Any]) -> None:
    """Asked again once the model has settled the ranker."""
    if Plan(**options_of(Plan, options)).rounds == 1:
        return
    if options.get("ranker", "dense") != "dense" or not typed("negatives", options.get("negatives", 1), int):
        raise InputError("--rounds needs --ranker dense and --negatives above 0; for others, `mine` first.")
    if options["loss"] == "distill" and "teacher" not in options:
        raise InputError("Mined negatives have no scores to distil; with --rounds, give a --teacher.")


def protocol_options(config: Config, tunings: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
    options = merged(read_config(PROTOCOL_PRESET), read_config(config), given)
    if fixed := options.keys() & {"max_steps", "max_minutes", "num_train_epochs", "eval_steps", "push_to_hub"}:
        raise InputError(f"{min(fixed)} does not apply to the protocol, whose runs last --epochs of --updates.")
    for tuning in tunings:
        tunings_of(tuning)
    return _ranker_options(options, Design, (), "protocol")


def check_conversion(settings: Mapping[str, Any]) -> None:
    refuse_unknown(settings, [Settings], CARD_OPTIONS, "convert")
    Settings(**options_of(Settings, settings))
    check_license(settings.get("license"))


def check_mining(output: Any, negatives: int, depth: int) -> Path:
    """Returns the output's path."""
    if output is None or Path(output).suffix != ".jsonl":
        raise InputError("Give --output, a file whose name ends in .jsonl.")
    if not 1 <= negatives <= depth:
        raise InputError(f"--negatives {negatives} cannot be drawn from --depth {depth}.")
    return Path(output)


def check_adaptation(corpus: Any, data: Any, split: str | None, max_minutes: float, strength: float | None) -> None:
    if corpus is None and data is None:
        raise InputError("Give the documents as --corpus, or a collection as --data.")
    if split is not None and data is None:
        raise InputError("--split chooses judgements from --data; pass --data too, or leave --split out.")
    if not max_minutes > 0:
        raise InputError(f"--max-minutes is {max_minutes}; give a number above 0.")
    if strength is not None and not 0 <= strength <= 10:
        raise InputError(f"--strength is {strength}; give a number from 0 to 10. The default is 1.")


def check_card(evaluate: Any, evaluate_name: str | None, baseline: Any) -> None:
    if evaluate is None and (evaluate_name or baseline):
        raise InputError("--evaluate-name and --baseline go with --evaluate BEIR_DIR.")


def _ranker_options(options: dict[str, Any], plan: Any, others: Collection[str], job: str) -> dict[str, Any]:
    """The checked options of `finetune` or `protocol`, in which `max_length` is a passage's."""
    if "max_length" in options:
        options["passage_max_length"] = typed("max_length", options.pop("max_length"), int)
    owners = [plan, declared("..corpora.finetuning", "Sampling"), declared("..trainers.tuning", "TuningOptions")]
    _check_training(options, owners, (*others, "max_length"), job)
    plan(**options_of(plan, options))
    return options


def _check_training(options: Mapping[str, Any], owners: list[Any], others: Collection[str], job: str) -> None:
    owners = [*owners, Settings, declared("..trainers.arguments", "CachedTrainingArguments")]
    refuse_unknown(options, owners, others, job)
    values = options_of_all(owners, options)
    refuse_unsupported_values(values)
    check_ranges(values)
    Settings(**options_of(Settings, options))
    check_license(options.get("license"))
    for name in ("output_dir", "resume_from_checkpoint"):
        if name in options:
            raise InputError(f"{name} is not needed: a run writes to --output, and resumes from there by itself.")
    for name in ("hub_model_id", "hub_version"):
        if name in options and "push_to_hub" not in options:
            raise InputError(f"{flag(name)} has no effect without --push-to-hub; add that.")
    if values.get("push_to_hub") and "hub_model_id" not in options:
        raise InputError("--push-to-hub needs --hub-model-id OWNER/NAME.")
