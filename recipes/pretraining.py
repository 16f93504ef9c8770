"""Raw text in, a pre-trained backbone out."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import set_seed

from .. import modeling_cocondenser as modeling
from ..corpora import Columns, Document, Source, read_pretraining_texts
from ..corpora.pretraining import DOCUMENT_LENGTH, PretrainingData, is_stream
from ..corpora.samplers import SAMPLERS
from ..model_cards import STARTING_MODEL, THIS_MODEL, Stage
from ..modeling_cocondenser import InputError, Settings
from ..modeling_cocondenser.loading import read_json
from ..retrieval import BM25
from ..trainers import PretrainingTrainer
from ..trainers.pretraining import probe_mrr
from ..trainers.processes import Processes
from .defaults import pretraining_defaults, pretraining_epochs
from .options import merged, options_of, preset_names, read_config, typed
from .output import RunFolder, open_run_folder
from .training import TrainingResult, column_options, connect_processes, push_run, run_identity, training_arguments
from .usage import DATA_OPTIONS, check_pretraining

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 1000  # documents read to tell whether a corpus is a preset's
PROBE_NOTE = (
    "The probe needs no labels: a sentence of each held-out document must find the rest of that document among "
    "others. It shows that training worked, and not how well real queries are answered."
)


def pretrain(
    model: str | os.PathLike[str],
    corpus: Source,
    output: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    general_corpus: Source | None = None,
    columns: Columns | None = None,
    **options: Any,
) -> TrainingResult:
    """Pre-train `model` on `corpus`. Calling it again resumes, or returns the finished result.

    `config` is a YAML file or a preset's name. `options` override it: `objective`, the fields of its sampler,
    of `Settings` and of `CachedTrainingArguments`. A config with `first_stage` runs that other config first,
    on `general_corpus` if there is one, in the folder `output` + "-stage-1".
    """
    check_pretraining(config, general_corpus, options, SAMPLERS)
    configured = read_config(config)
    if first_stage := configured.pop("first_stage", None):
        if "first_stage" in read_config(first_stage):
            raise InputError(f"The first stage, {first_stage}, has a first stage of its own; two stages are the most.")
        if general_corpus is None and is_stream(corpus):
            raise InputError("A stream can be read only once; give the first stage its own general_corpus.")
        _check_corpus(corpus, columns, merged(configured, options))
        if options.get("max_minutes"):
            options["max_minutes"] = typed("max_minutes", options["max_minutes"], float) / 2
        stage_output = f"{os.path.abspath(output)}-stage-1"
        stage_corpus = corpus if general_corpus is None else general_corpus
        # The main branch, the version, and the data's name and terms, belong to the second stage.
        own: dict[str, Any] = {"hub_version": None, "hub_revision": "stage-1"}
        own |= {} if general_corpus is None else {"data_name": None, "data_terms": None}
        pretrain(model, stage_corpus, stage_output, config=first_stage, columns=columns, **options | own)
        model, options["revision"] = stage_output, None
    options = merged(configured, options)
    preset = str(config) if config in preset_names() and _paper_corpus(options) else None
    return _pretrain(model, corpus, Path(output), columns, options, preset)


def _pretrain(
    name: Any, corpus: Source, output: Path, columns: Columns | None, options: dict[str, Any], preset: str | None
) -> TrainingResult:
    processes = connect_processes(options)
    objective = options.get("objective", "cocondenser")
    sampler_class = SAMPLERS[objective]
    set_seed(training_arguments(output, options).seed)  # new heads are drawn from it

    with open_run_folder(output, processes) as folder:
        hub = {"revision": options["revision"]} if "revision" in options else {}
        model_class = getattr(modeling, sampler_class.model_class)
        is_embedder = read_json(name, "modules.json", **hub) is not None
        model = model_class.from_backbone(name, **hub, **options_of(Settings, options))
        options = merged(pretraining_defaults(objective, model, is_embedder), options)
        model.configure(**options_of(Settings, options))
        if is_embedder:
            logger.warning(
                "%s is already a retriever, which pre-training can damage; evaluate both on real queries.", name
            )

        _check_corpus(corpus, columns, options)
        data_options = {key: typed(key, options[key], kind) for key, kind in DATA_OPTIONS.items() if key in options}
        sampler = sampler_class(**options_of(sampler_class, options))
        data = PretrainingData.build(corpus, model, sampler, columns=columns, **data_options)
        _report_corpus(data, options, processes)
        if data.size:
            options = merged({"num_train_epochs": pretraining_epochs(data.size)}, options)

        trainer = PretrainingTrainer(model, training_arguments(output, options), train_dataset=data)
        cutting = {"objective": objective, "document_length": DOCUMENT_LENGTH, **data_options, **asdict(sampler)}
        identity = cutting | run_identity("pretrain", model, data.fingerprint, options)

        def measure(before: dict[str, float], after: dict[str, float]) -> dict[str, dict[str, float]]:
            if not data.held_out:
                return {}
            if is_embedder:  # compare with the retriever as it was, whose pooling may not be [CLS]
                start = modeling.DenseRetriever.from_backbone(name, **hub).to(processes.device)
                before["probe_mrr"] = probe_mrr(start, data.held_out)
            lexical = _bm25_probe_mrr(model.tokenizer, data.held_out)
            scores = {THIS_MODEL: after["probe_mrr"], STARTING_MODEL: before["probe_mrr"], "BM25": lexical}
            return {system: {"probe MRR": score} for system, score in scores.items()}

        given = {"objective": objective, **options, **data_options, "paper_corpus": None, "any_corpus": None}
        given |= column_options(columns) | {"streaming": data.size is None or None}
        stage = Stage("pretrain", name, {"corpus": corpus}, given, preset, counts=data.counts, results_note=PROBE_NOTE)
        return _train(folder, identity, trainer, stage, measure)


def _train(
    folder: RunFolder,
    identity: dict[str, Any],
    trainer: PretrainingTrainer,
    stage: Stage,
    measure: Callable[[dict[str, float], dict[str, float]], Mapping[str, Mapping[str, float]]],
) -> TrainingResult:
    """Train, save and push. `measure(before, after)` gives the results for the card of `stage`."""
    if finished := folder.claim(identity):
        logger.info("%s already holds this finished run.", folder.path)
        return TrainingResult(output=str(folder.path), **finished, pushed_to=push_run(folder, trainer.args))
    trainer.describe(stage, identity)
    trainer.train(resume_from_checkpoint=True)

    evaluations = [entry for entry in trainer.state.log_history if "eval_loss" in entry] or [{}]
    before, after = (
        {name.removeprefix("eval_"): value for name, value in entry.items() if name.startswith("eval_")}
        for entry in (evaluations[0], evaluations[-1])
    )
    trainer.describe(replace(stage, results=measure(before, after)), identity)
    minutes = round(trainer.schedule.state.seconds / 60, 2)
    result = {
        "steps": trainer.state.global_step,
        "minutes": minutes,
        "before": before,
        "after": after,
        "counts": dict(stage.counts),
    }

    def save(staging: Path) -> None:
        trainer.save_model(str(staging))
        trainer.state.save_to_json(staging / "trainer_state.json")

    folder.finish(result, save)
    return TrainingResult(output=str(folder.path), **result, pushed_to=push_run(folder, trainer.args))


def _bm25_probe_mrr(tokenizer: Any, held_out: PretrainingData) -> float:
    queries, passages = (tokenizer.batch_decode(rows, skip_special_tokens=True) for rows in held_out.probe())
    index = BM25(Document(str(number), "", text) for number, text in enumerate(passages))
    run = index.search({str(number): text for number, text in enumerate(queries)}, len(passages))
    ranks = [sum(score >= found[own] for score in found.values()) for own, found in run.items() if own in found]
    return sum(1 / rank for rank in ranks) / len(queries)


def _paper_corpus(options: Mapping[str, Any]) -> Mapping[str, Any] | None:
    return None if typed("any_corpus", options.get("any_corpus", False), bool) else options.get("paper_corpus")


def _mismatch(expected: Mapping[str, Any], finding: str) -> InputError:
    return InputError(f"This preset is for {expected['name']}, but {finding}. Add --any-corpus to use it all the same.")


def _check_corpus(corpus: Source, columns: Columns | None, options: Mapping[str, Any]) -> None:
    """Tell passages from documents by their first rows, before hours go into tokenising the wrong ones."""
    if (expected := _paper_corpus(options)) and not is_stream(corpus):
        texts = list(islice(read_pretraining_texts(corpus, columns), SAMPLE_SIZE))
        words = sum(len(text.text.split()) or sum(map(len, text.spans)) for text in texts) / len(texts)
        if words < expected.get("least_mean_words", 0):
            raise _mismatch(expected, f"this corpus averages {words:.0f} words, like passages and not whole documents")


def _report_corpus(data: PretrainingData, options: Mapping[str, Any], processes: Processes) -> None:
    counts, expected = data.counts, _paper_corpus(options)
    if data.size and expected and counts["documents"] < expected.get("least_documents", 0):
        raise _mismatch(expected, f"this corpus has only {counts['documents']:,} documents")
    if processes.rank == 0:
        logger.info(
            "%s documents%s: %d skipped as too short, %d held out for the probe.",
            f"{counts['documents']:,}",
            "" if data.size else " so far",
            counts["skipped"],
            counts["held_out"],
        )
