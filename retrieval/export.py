"""Ids, texts and vectors as one Parquet file, for a vector database of the user's own."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from ..corpora import Columns, Source, read_documents
from ..modeling_cocondenser.errors import InputError
from .encoding import Model, load_encoder
from .index_writer import IndexWriter, writing_to
from .manifest import MANIFEST, EncoderRecord, Manifest, replacing
from .shards import Shard, scan, shards_of

logger = logging.getLogger(__name__)

METADATA_KEY = b"cocondenser"


def encode_corpus(
    model: Model,
    corpus: Source,
    output: str | os.PathLike[str],
    *,
    columns: Columns | None = None,
    split_long: bool = False,
    precision: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Write the columns `id`, `title`, `text` and `vector`, and return the counts, dimension, similarity and prompts.

    With `split_long` each row is one passage, and `passage` numbers those of one document from 0.
    Until the file is whole the work lies in `OUTPUT.partial`, from which an interrupted call carries on.
    """
    path = Path(output).absolute()
    if path.suffix.lower() != ".parquet":
        raise InputError(f"encode writes Parquet, so --output should end in .parquet, and {output} does not.")
    documents = read_documents(corpus, columns)
    if path.exists():
        manifest = _manifest_in(path)
        manifest.refuse_changes(path, EncoderRecord.of(load_encoder(model)), split_long, precision, scan(documents))
        logger.info(f"{path} already holds these documents; nothing to do.")
        return manifest.summary()

    encoder, folder = load_encoder(model), path.with_name(f"{path.name}.partial")
    with writing_to(folder) as processes:
        writer = IndexWriter(folder, encoder, processes, progress, precision)
        manifest = writer.complete(lambda writer: writer.begin(documents, split_long), "exact", {})
        processes.on_first(lambda: _export(folder, manifest, path, progress))
    return manifest.summary()


def _manifest_in(path: Path) -> Manifest:
    import pyarrow.parquet as pq

    try:
        stored = (pq.read_schema(path).metadata or {})[METADATA_KEY]
    except (pa.ArrowInvalid, OSError, KeyError):
        raise InputError(f"{path} exists, and `encode` did not write it. Choose another --output.") from None
    return Manifest.from_json(stored, path)


def _export(folder: Path, manifest: Manifest, path: Path, progress: bool) -> None:
    import pyarrow.parquet as pq

    (part,) = manifest.parts
    schema = _rows(next(shards_of(folder, part)), manifest.split_long).schema
    schema = schema.with_metadata({METADATA_KEY: manifest.to_json()})
    with (
        replacing(path, scratch=folder) as unfinished,
        pq.ParquetWriter(unfinished, schema, use_dictionary=False) as writer,
    ):
        for shard in tqdm(
            shards_of(folder, part), "Writing", len(part.documents), unit=" shards", disable=not progress
        ):
            writer.write_batch(_rows(shard, manifest.split_long))
    (folder / MANIFEST).unlink()  # without it, `writing_to` clears the folder away


def _rows(shard: Shard, split_long: bool) -> pa.RecordBatch:
    offsets = shard.block.offsets
    owners = np.repeat(np.arange(shard.block.documents), np.diff(offsets))
    columns = {name: shard.texts[name].take(owners) for name in ("id", "title")}
    if split_long:
        columns |= {"passage": np.arange(len(owners)) - offsets[owners], "text": shard.encoded["passages"].values}
    else:
        columns["text"] = shard.texts["text"]
    return pa.record_batch(columns | {"vector": shard.encoded["vectors"].values})
