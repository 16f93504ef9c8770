"""From whatever names the data (a path, a pattern, a Hub name, an object in Python) to its tables."""

from __future__ import annotations

import difflib
import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..modeling_cocondenser.errors import InputError
from .columns import Layout
from .delimited import read_delimited
from .files import (
    DELIMITED_SUFFIXES,
    JSON_SUFFIXES,
    PROSE_SUFFIXES,
    format_suffix,
    join_blocks,
    read_blocks,
    split_lines,
)
from .folders import Folder, in_natural_order
from .hub import open_hub_folder
from .json_records import read_json_records
from .objects import dataset_rows, mapping_rows, tables_of_records
from .records import Source
from .table import Table
from .topics import holds_topics, read_topics
from .values import looks_like_id, show

_UNREAD_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".pdf", ".docx", ".doc", ".html", ".htm"),
    *(".zip", ".tar", ".tgz", ".7z", ".zst", ".pkl", ".pickle", ".pt", ".npy", ".arrow"),
)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"[^\n]*"\s*(?:,|\]\s*\Z)')


@dataclass(frozen=True)
class Files:
    """Some files of a folder, as a source."""

    folder: Folder
    names: list[str]


def source_name(source: Source | Files) -> str:
    if isinstance(source, Files):
        return f"{source.folder.name}/{source.names[0]}" if len(source.names) == 1 else source.folder.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def is_rereadable(source: Source) -> bool:
    """Whether it names files, and not a pipe or an object that may be used up."""
    return isinstance(source, str | os.PathLike) and not Path(source).is_fifo()


def locate(source: str | os.PathLike[str]) -> Path | Folder | Files:
    """Find a file, a folder, a pattern's files or a Hub data set, without reading any rows."""
    name = os.path.expanduser(source)
    if os.path.isdir(name):
        return Folder.local(Path(name))
    if os.path.exists(name):
        return Path(name)
    if (chosen := re.fullmatch(r"(.+?):([^:/\\]*)(?::([^:/\\]+))?", name)) and os.path.isdir(chosen[1]):
        return replace(Folder.local(Path(chosen[1])), config=chosen[2] or None, split=chosen[3])
    if wildcard := re.search(r"[*?\[]", name):
        root = Path(os.path.dirname(name[: wildcard.start()]))
        matches = (Path(match) for match in glob.iglob(name, recursive=True))
        if files := in_natural_order(match.relative_to(root).as_posix() for match in matches if match.is_file()):
            return Files(Folder(str(root), files, root.joinpath), files)
        raise InputError(f"{name}: no such file; nothing matches this pattern.")
    if folder := open_hub_folder(name):
        return folder
    parent, missing = os.path.split(name)
    siblings = os.listdir(parent or ".") if os.path.isdir(parent or ".") and os.access(parent or ".", os.R_OK) else []
    close = difflib.get_close_matches(missing, siblings, n=1, cutoff=0.8)
    hint = f" Did you mean {os.path.join(parent, close[0])}?" if close else ""
    raise InputError(f"{name if 0 < len(name) < 300 else show(name)}: no such file or folder.{hint}")


def open_tables(source: Source | Files, layout: Layout) -> Iterator[Table]:
    """Find the source now and read it lazily. Each table's rows must be used before the next is asked for."""
    found = locate(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(found, Path):
        return _file_tables(found, str(found), layout)
    if isinstance(found, Folder):
        if {"state.json", "dataset_info.json"} <= set(found.files) and not found.is_on_hub:
            return _object_tables(_load_saved_dataset(found.name), found.name, layout)
        if "dataset_dict.json" in found.files and not found.is_on_hub:
            raise InputError(
                f"{found.name} holds several saved splits. Name the folder of one, as in {found.name}/train."
            )
        found = Files(found, found.select(layout.collection_part))
    if isinstance(found, Files):
        return _folder_tables(found, layout)
    if isinstance(found, list | tuple) and found and all(isinstance(item, os.PathLike) for item in found):
        return chain.from_iterable([open_tables(path, layout) for path in found])
    return _object_tables(found, source_name(found), layout)


def _load_saved_dataset(folder: str) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(folder)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{folder} is not a whole saved data set. Write it again with save_to_disk.") from error


def _object_tables(source: Any, name: str, layout: Layout) -> Iterator[Table]:
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise InputError(f"This data set has the splits {', '.join(source)}. Pass one of them, as in data['train'].")
    if datasets and isinstance(source, datasets.Dataset):
        source = dataset_rows(source, layout, name)
    elif pandas and isinstance(source, pandas.DataFrame):
        frame = source.astype(object).where(source.notna(), None)
        source = (dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None))
    elif isinstance(source, Mapping):
        source = mapping_rows(source, layout, name)
    elif not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InputError(f"Expected a path, a data set or a list of rows, not {show(source)}.")
    return tables_of_records(enumerate(source), name, "row", layout)


def _folder_tables(files: Files, layout: Layout) -> Iterator[Table]:
    for file in files.names:
        path, name = files.folder.fetch(file), f"{files.folder.name}/{file}"
        is_shard = files.folder.is_on_hub or file == "para.txt"
        if layout.bare_role == "text" and path.suffix.lower() in PROSE_SUFFIXES and not is_shard:
            yield _whole_file(path, name, file)
        else:
            yield from _file_tables(path, name, layout)


def _whole_file(path: Path, name: str, identifier: str) -> Table:
    """A text file as one document. A Markdown file's opening heading is its title."""
    title, text = "", join_blocks(read_blocks(path, name), name)
    if path.suffix.lower() in (".md", ".markdown") and (heading := re.match(r"\s*# +(.+)", text)):
        title, text = heading[1], text[heading.end() :]
    row = {"id": identifier, "title": title, "text": text}
    return Table(name, "line", list(row), {role: role for role in row}, iter([(1, row)]))


def _file_tables(path: Path, name: str, layout: Layout) -> Iterator[Table]:
    suffix = format_suffix(path)
    if suffix in _UNREAD_SUFFIXES:
        raise InputError(f"{name}: {suffix} files are not read. Unpack or export it as JSON Lines, CSV or plain text.")
    if suffix == ".parquet":
        yield from _parquet_tables(path, name, layout)
        return
    if suffix in (".md", ".markdown") and layout.bare_role == "text":
        yield _whole_file(path, name, path.name)
        return
    blocks = read_blocks(path, name)
    start = next(blocks, "")
    blocks = chain([start], blocks)
    if suffix in JSON_SUFFIXES or _JSON_START.match(start[:2000]):
        yield from _json_tables(blocks, name, layout, may_be_mapping=suffix not in (".jsonl", ".ndjson"))
    elif suffix not in DELIMITED_SUFFIXES and holds_topics(start):
        yield from tables_of_records(read_topics(join_blocks(blocks, name)), name, "line", layout)
    elif re.match(r"\s*<(?:\?xml|doc>|!doctype|html)", start, re.IGNORECASE):
        raise InputError(f"{name} is XML or HTML, of which only TREC topics are read. Export it as JSON Lines or TSV.")
    elif table := read_delimited(split_lines(blocks, name), name, layout, must_be_table=suffix in DELIMITED_SUFFIXES):
        yield table


def _json_tables(blocks: Iterator[str], name: str, layout: Layout, *, may_be_mapping: bool) -> Iterator[Table]:
    records = read_json_records(blocks, name)
    first = list(islice(records, 2))
    if may_be_mapping and len(first) == 1 and isinstance(only := first[0][1], dict):
        # One row of unknown columns must not pass for a mapping from ids to texts.
        holds_rows = any(isinstance(value, list | dict) for value in only.values()) or all(map(looks_like_id, only))
        if holds_rows and not layout.is_complete(layout.match(only)):
            return tables_of_records(enumerate(mapping_rows(only, layout, name), 1), name, "record", layout)
    if len(first) == 2 and first[0][0] == first[1][0]:  # all on one line, whose number would tell nothing
        return tables_of_records(enumerate((record for _, record in chain(first, records)), 1), name, "record", layout)
    return tables_of_records(chain(first, records), name, "line", layout)


def _parquet_tables(path: Path, name: str, layout: Layout) -> Iterator[Table]:
    import pyarrow
    from pyarrow import parquet

    unreadable = f"{name} is not a whole Parquet file. Download or write it again."

    def rows(file: Any, wanted: list[str]) -> Iterator[dict[str, Any]]:
        try:
            for batch in file.iter_batches(batch_size=1024, columns=wanted, use_threads=False):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(unreadable) from error

    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(unreadable) from error
    with file:
        columns = file.schema_arrow.names
        keys = layout.resolve(columns, name)
        yield Table(name, "row", columns, keys, enumerate(rows(file, list(keys.values()))))
