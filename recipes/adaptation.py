"""A corpus in, a better retriever for it out, with no labels."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..corpora import Columns, Document, Qrels, Source, open_collection, read_documents
from ..corpora.sampling import content_key
from ..model_cards import STARTING_MODEL, THIS_MODEL, Stage, check_license, write_card
from ..modeling_cocondenser import DenseRetriever, InputError
from ..modeling_cocondenser.loading import own_class, read_json
from ..retrieval import build_index
from ..retrieval.encoding import load_encoder
from .adapting import Adaptation, Outcome, plain_encoder
from .budget import Budget, in_words
from .checking import METRIC
from .output import RunFolder, open_run_folder
from .plans import DEFAULT_MINUTES
from .pretraining import pretrain
from .remembering import RememberedEncoder
from .survey import Survey, survey_corpus
from .training import column_options, connect_processes, weights_digest
from .usage import check_adaptation

logger = logging.getLogger(__name__)

PRETRAINING_SHARE = 0.5
INDEX, WORK = "index", ".work"
MOST_DOCUMENTS_FOR_BM25 = 200_000  # its terms are counted in memory


@dataclass
class AdaptationResult:
    output: str
    index: str | None  # None unless the whole corpus was encoded
    model: str  # the one it started from
    steps: list[str]  # what was done, in words
    check: str | None  # "judgements" or "label-free"
    check_queries: int
    before: dict[str, float]  # dense search alone, on the check's queries
    after: dict[str, float]
    strength: float  # of the lexical evidence; 1 is the default and 0 is none
    vectors_changed: bool  # whether passages that the starting model encoded must be encoded again
    dimension: int
    starting_dimension: int
    split_long: bool
    documents: int
    passages: int  # that it learnt from
    coverage: float  # their share of the corpus
    minutes: float


def adapt(
    corpus: Source | None,
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    max_minutes: float = DEFAULT_MINUTES,
    keep_vectors: bool = False,
    data: str | os.PathLike[str] | None = None,
    split: str | None = None,
    strength: float | None = None,
    split_long: bool | None = None,
    columns: Columns | None = None,
    license: str | None = None,
    data_name: str | None = None,
    data_terms: str | None = None,
    progress: bool = True,
) -> AdaptationResult:
    """Adapt `model` to `corpus`, and index the corpus if time allows. Calling it again resumes, or returns the result.

    `keep_vectors` changes the query side only. `data` is a collection whose judgements check the result and train
    nothing; its corpus is used if `corpus` is None. `strength` scales the lexical evidence, which is 1 by default.
    """
    budget = Budget(max_minutes)
    check_adaptation(corpus, data, split, max_minutes, strength)
    check_license(license)
    processes = connect_processes({})
    if processes.count > 1:
        raise InputError("adapt runs in one process; start it without a launcher. `index` can use several.")
    queries, qrels, split = _judgements(data, split, columns)
    source: Any = data if corpus is None else list(corpus) if isinstance(corpus, Iterator) else corpus
    documents = partial(read_documents, source, columns)

    with open_run_folder(output, processes) as folder:
        relevant = {name for grades in qrels.values() for name, grade in grades.items() if grade > 0}
        survey = survey_corpus(documents(), relevant, progress)
        name = os.fspath(model or survey.default_model)
        if model is None:
            logger.info(f"The corpus is in {' and '.join(survey.languages)}, so the starting model is {name}.")
        start = load_encoder(name)
        survey.refuse_unreadable(start)
        if split_long is None:
            # Stored vectors are mostly of documents that were cut off, unless that would lose most of the text.
            split_long = not keep_vectors or survey.cut_share(start) > 0.5
        job = Adaptation(start, survey, folder.path / WORK, budget, keep_vectors, split_long, progress)
        job.refuse_too_little()
        if qrels and relevant.isdisjoint(document.id for document in survey.sample):
            raise InputError(f"The corpus has none of the documents judged in {data}; check that their ids match.")

        options = {"keep_vectors": keep_vectors, "strength": strength, "split_long": split_long, "split": split}
        identity = {"job": "adapt", "model": weights_digest(start), "data": survey.fingerprint, **options}
        identity |= asdict(start.settings) | {"judgements": content_key(repr((queries, qrels)).encode())}
        if finished := folder.claim(identity):
            logger.info(f"{folder.path} already holds this adapted model.")
            result = _from_record(finished, folder.path, name)
        else:
            if _is_raw_backbone(name) and not keep_vectors:
                job.use_pretrained(*_pretrain(name, survey, folder.path / WORK, budget))
            outcome = job.run(queries, qrels, strength)
            result = _summarise(job, outcome, folder.path, name)
            card = {"license": license, "data_name": data_name, "data_terms": data_terms}
            flags = _as_flags(options) | {"max_minutes": max_minutes} | column_options(columns) | card
            stage = Stage("adapt", name, {"corpus": corpus, "data": data}, flags)
            folder.finish(_to_record(result), partial(_save, outcome.model, stage, result))
            del outcome
        del job, start, survey
        return _finish_index(folder, result, documents, budget, progress)


def _judgements(data: Any, split: str | None, columns: Columns | None) -> tuple[dict[str, str], Qrels, str | None]:
    if data is None:
        return {}, {}, None
    collection = open_collection(data, columns)
    split = split or next((name for name in ("dev", "validation", "train") if name in collection.splits), None)
    if split is None:
        split = collection.splits[0]
        logger.warning(f"{data} has no dev or train split, so the {split} split decides which model is kept.")
    return collection.queries(split), collection.qrels(split), split


def _as_flags(options: dict[str, Any]) -> dict[str, Any]:
    """For the card's command, in which a flag that is off is left out."""
    flags = {name: value for name, value in options.items() if value is not False}
    return flags if options["split_long"] else flags | {"no_split_long": True}


def _is_raw_backbone(name: str) -> bool:
    is_tevatrons = any(read_json(name, file) for file in ("query_model/config.json", "pooler_config.json"))
    return not (read_json(name, "modules.json") or own_class(name) or is_tevatrons)


def _pretrain(name: str, survey: Survey, work: Path, budget: Budget) -> tuple[DenseRetriever, int]:
    minutes = PRETRAINING_SHARE * budget.minutes
    logger.info(f"{name} is not yet a retriever, so it is first pre-trained for {in_words(60 * minutes)}.")
    trained = pretrain(name, survey.sample, work / "pretrained", max_minutes=minutes)
    return load_encoder(trained.output), trained.steps


def _summarise(job: Adaptation, outcome: Outcome, output: Path, name: str) -> AdaptationResult:
    before, after = ({METRIC: value} if outcome.check else {} for value in (outcome.before, outcome.after))
    return AdaptationResult(
        output=str(output),
        index=str(output / INDEX) if outcome.has_time_for_index else None,
        model=name,
        steps=job.steps,
        check=outcome.check,
        check_queries=outcome.queries,
        before=before,
        after=after,
        strength=outcome.strength,
        vectors_changed=outcome.model.passage_fingerprint() != job.start.passage_fingerprint(),
        dimension=outcome.model.dimension,
        starting_dimension=job.start.dimension,
        split_long=job.split_long,
        documents=job.survey.documents,
        passages=len(job.sample.passages),
        coverage=job.sample.coverage,
        minutes=round(job.budget.spent / 60, 2),
    )


def _to_record(result: AdaptationResult) -> dict[str, Any]:
    """The result without its paths."""
    return asdict(result) | {"output": None, "model": None, "index": result.index and INDEX}


def _from_record(record: dict[str, Any], output: Path, name: str) -> AdaptationResult:
    index = record["index"] and str(output / INDEX)
    return replace(AdaptationResult(**record), output=str(output), model=name, index=index)


def describe_check(result: AdaptationResult) -> str:
    among = f"the {result.passages:,} passages" + ("" if result.coverage == 1 else " of the sample")
    if result.check == "judgements":
        return f"Dense search for {result.check_queries:,} judged queries among {among}."
    return (
        f"Label-free: {result.check_queries} held-out sentences search {among} for the one they were cut from. "
        "Real queries usually gain less."
    )


def _save(model: DenseRetriever, stage: Stage, result: AdaptationResult, staging: Path) -> None:
    model.save_pretrained(staging)
    stage = replace(stage, minutes=result.minutes, counts={"documents": result.documents})
    if result.check:
        results = {THIS_MODEL: result.after, STARTING_MODEL: result.before}
        stage = replace(stage, results=results, results_note=describe_check(result))
    write_card(staging, stage)


def _finish_index(
    folder: RunFolder,
    result: AdaptationResult,
    documents: Callable[[], Iterable[Document]],
    budget: Budget,
    progress: bool,
) -> AdaptationResult:
    """The model is saved by now, and the vectors that were remembered spare the encoder a second pass."""
    work = folder.path / WORK
    if result.index and (work.exists() or not os.path.exists(result.index)):
        model = load_encoder(folder.path)
        remembered = RememberedEncoder(plain_encoder(model), work)
        remembered.stop_remembering()
        build_index(
            model,
            documents(),
            result.index,
            split_long=result.split_long,
            hybrid=result.documents <= MOST_DOCUMENTS_FOR_BM25,
            encode_tokens=partial(remembered.passages, model),
            progress=progress,
        )
        result.minutes = max(result.minutes, round(budget.spent / 60, 2))
        folder.finish(_to_record(result))
    shutil.rmtree(work, ignore_errors=True)
    return result
