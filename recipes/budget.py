"""Encoding as much of a corpus's sample as the time allows, and estimating what the whole would take."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tqdm.auto import tqdm

from ..corpora import Document
from ..modeling_cocondenser import DenseRetriever
from .checking import token_rows
from .remembering import RememberedEncoder
from .survey import Survey, size_of

logger = logging.getLogger(__name__)

MOST_PASSAGES = 50_000
FIRST_STEP, STEP = 128, 256  # passages; the first step is taken whatever the time


@dataclass
class Budget:
    minutes: float
    started: float = field(default_factory=time.monotonic)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    def allows(self, seconds: float) -> bool:
        return self.spent + seconds <= 60 * self.minutes


@dataclass
class Sample:
    passages: list[Document]  # each has its document's id
    coverage: float  # of the corpus's distinct text
    seconds_for_all: float


def in_words(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.0f} seconds" if seconds >= 1.5 else "a second"
    amount, unit = (seconds / 3600, "hours") if seconds > 7200 else (seconds / 60, "minutes")
    return f"{amount:,.0f} {unit}" if amount >= 10 else f"{amount:.1f} {unit}"


def passages_of(model: DenseRetriever, documents: Sequence[Document], split_long: bool) -> Iterator[Document]:
    """The passages that an index would hold."""
    for document in documents:
        (texts,) = model.split_passages([document.text], [document.title]) if split_long else [[document.text]]
        yield from (document._replace(text=text) for text in texts)


def encode_sample(
    survey: Survey,
    model: DenseRetriever,
    encoders: Sequence[RememberedEncoder],
    split_long: bool,
    budget: Budget,
    progress: bool,
) -> Sample:
    """Have each encoder read passages, as `model` splits them, until the time or the sample runs out."""
    pending = islice(passages_of(model, survey.sample, split_long), MOST_PASSAGES)
    passages: list[Document] = []
    characters, seconds, reached = 0, 0.0, set()
    with tqdm(desc="Encoding", total=len(survey.sample), unit=" documents", disable=not progress) as bar:
        while step := list(islice(pending, STEP if passages else FIRST_STEP)):
            if passages and not budget.allows(seconds * len(step) / len(passages) + _later(seconds, len(passages))):
                break
            for remembered in encoders:
                rows = token_rows(remembered.encoder, step)
                remembered.own_vectors(rows, "passage")
                seconds += remembered.seconds_per_token * sum(map(len, rows))
            characters += sum(map(size_of, step))
            if not passages:
                with tqdm.external_write_mode():
                    _announce(survey, seconds * survey.characters / characters, budget)
            passages += step
            reached |= {passage.id for passage in step}
            bar.update(len(reached) - bar.n)
    is_whole = not step and len(passages) < MOST_PASSAGES and survey.is_whole
    coverage = 1.0 if is_whole else min(characters / survey.characters, 0.99)
    return Sample(passages, coverage, seconds * survey.characters / characters)


def _later(encoding_seconds: float, passages: int) -> float:
    """About how long it takes to fit, check and index passages once they are encoded."""
    return 10 + 0.1 * encoding_seconds + 0.003 * min(passages, MOST_PASSAGES)


def _announce(survey: Survey, seconds: float, budget: Budget) -> None:
    estimate = f"Encoding {survey.documents:,} documents takes about {in_words(seconds)} here"
    if budget.allows(seconds + _later(seconds, survey.documents)):
        logger.info(f"{estimate}.")
    else:
        logger.warning(
            f"{estimate}, which is too long for --max-minutes {budget.minutes:g}. Unless it speeds up, the model "
            "is adapted on a sample, and no index is made."
        )
