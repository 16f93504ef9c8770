"""Training examples from a file of rows, with the ids in them looked up."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice

from .columns import Columns
from .documents import at_least_one, read_documents
from .queries import read_queries
from .records import Document, Source, TrainingExample
from .sources import is_rereadable, open_tables, source_name
from .table import Table
from .training_rows import TRAINING_ROWS, Draft, RowParser
from .values import list_some, show

logger = logging.getLogger(__name__)

LocatedDraft = tuple[Table, int, Draft]


def read_training_examples(
    source: Source, corpus: Source | None = None, queries: Source | None = None, columns: Columns | None = None
) -> Iterator[TrainingExample]:
    """Stream one example for each row. Ids are looked up in `corpus` and `queries`.

    A passage that comes without an id gets a hash of its text, so that equal passages have equal ids.
    """
    name = source_name(source)

    def read_drafts() -> Iterator[LocatedDraft]:
        return _drafts(open_tables(source, TRAINING_ROWS.with_columns(columns)), name, has_corpus=corpus is not None)

    def examples(drafts: Iterator[LocatedDraft]) -> Iterator[TrainingExample]:
        for done, (table, number, draft) in enumerate(drafts):
            if draft.example.query and not draft.document_ids():
                yield _complete(table, number, draft, {}, {})
                continue
            if draft.document_ids() and corpus is None:
                raise table.error(number, "the passages are given as ids. Name the file of their texts with --corpus.")
            if not draft.example.query and queries is None:
                raise table.error(number, "the query is given as an id. Name the file of its text with --queries.")
            # A first pass learns which documents are needed. Only rows that cannot be read twice stay in memory.
            rest: Iterable[LocatedDraft] = chain([(table, number, draft)], drafts)
            rest = rest if is_rereadable(source) else list(rest)
            needed = {identifier for _, _, later in rest for identifier in later.document_ids()}
            documents = {} if corpus is None else {d.id: d for d in read_documents(corpus, columns) if d.id in needed}
            query_columns = columns and replace(columns, query=None, query_id=None)  # those are the training file's
            texts = {} if queries is None else read_queries(queries, query_columns)
            for located in islice(read_drafts(), done, None) if is_rereadable(source) else rest:
                yield _complete(*located, documents, texts)

    return at_least_one(examples(read_drafts()), f"{name} holds no usable training rows.")


def _complete(
    table: Table, number: int, draft: Draft, documents: Mapping[str, Document], queries: Mapping[str, str]
) -> TrainingExample:
    def look_up(passage: Document | str) -> Document:
        if isinstance(passage, Document):
            return passage
        if passage not in documents:
            raise table.error(number, f"document {show(passage)} is not in the corpus. Is --corpus the right file?")
        return documents[passage]

    example = draft.example
    example.query = example.query or queries.get(example.query_id or "", "")
    if not example.query:
        raise table.error(number, f"query {show(example.query_id)} has no text. Is --queries the right file?")
    example.positives, example.negatives = list(map(look_up, draft.positives)), list(map(look_up, draft.negatives))
    return example


def _drafts(tables: Iterable[Table], name: str, has_corpus: bool) -> Iterator[LocatedDraft]:
    skipped = 0
    for index, table in enumerate(tables):
        parser = RowParser(table, has_corpus)
        if index == 0 and not parser.negative_roles and (unused := table.unused_columns()):
            logger.warning(
                "%s has no usual column of negatives. If one of %s holds them, name it with --negative-column.",
                name,
                list_some(unused),
            )
        for number, draft in table.convert(parser):
            if draft is None:
                skipped += 1
            else:
                yield table, number, draft
    if skipped:
        logger.warning("%s: skipped %d rows that have no positive passage.", name, skipped)
