"""The commands `index`, `search` and `encode`."""

from __future__ import annotations

import argparse
import os
import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.settings import PRECISIONS
from .columns import add_column_options, columns_from
from .common import Commands, add_command, given, is_first_process, positive_int, print_json, print_table

if TYPE_CHECKING:
    from ..retrieval import Hit

MODEL_HELP = "a Hub name or a folder: a retriever, a plain backbone or a sentence-transformers model"
CONTROLS_AND_SPACES = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")
SHOWN_CHARACTERS = 300


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "index", "Encode a corpus into a searchable folder.", run_index)
    parser.add_argument("--model", metavar="M", help=f"{MODEL_HELP} (not needed with --add)")
    _add_corpus_options(parser)
    parser.add_argument("--output", metavar="DIR", required=True, help="the index; a rerun carries on where it stopped")
    parser.add_argument("--add", action="store_true", help="add the corpus's new documents to the index in --output")
    parser.add_argument(
        "--kind", choices=["exact", "hnsw", "ivfpq"], help="how to search (default: exact); can be changed by a rerun"
    )
    parser.add_argument("--hybrid", action="store_true", help="store BM25's scores too, for `search --hybrid`")
    _add_search_settings(parser, "default: the least that reaches a recall@10 of 0.95")

    parser = add_command(commands, "search", "Search an index.", run_search)
    parser.add_argument("--index", metavar="DIR", required=True, help="a folder that `index` wrote")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--query", metavar="TEXT", help="one query, whose hits are shown with their texts")
    asked.add_argument("--queries", metavar="PATH", help="a file of queries")
    parser.add_argument("--top-k", metavar="K", type=positive_int, default=10, help="hits per query (default: 10)")
    parser.add_argument("--output", metavar="RUN", type=Path, help="write a TREC run to this file")
    parser.add_argument("--overwrite", action="store_true", help="let --output replace a file that exists")
    parser.add_argument("--model", metavar="M", help="encode queries with this model, not the index's own copy")
    parser.add_argument("--exact", action="store_true", help="search an HNSW or IVF-PQ index exactly")
    add_hybrid_options(parser)
    _add_search_settings(parser, "default: as saved in the index")
    add_column_options(parser)

    parser = add_command(commands, "encode", "Write a corpus's ids, texts and vectors to Parquet.", run_encode)
    parser.add_argument("--model", metavar="M", required=True, help=MODEL_HELP)
    _add_corpus_options(parser)
    parser.add_argument("--output", metavar="FILE.parquet", required=True, help="a rerun carries on where it stopped")


def add_hybrid_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--hybrid", action="store_true", help="fuse the dense scores with BM25's")
    parser.add_argument("--bm25-weight", type=float, metavar="SHARE", help="with --hybrid: BM25's share, from 0 to 1")


def add_precision_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="int8 is the quickest on a CPU; it is first checked against fp32 (default: bf16 on a GPU, else fp32)",
    )


def hybrid_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"hybrid": arguments.hybrid, "bm25_weight": arguments.bm25_weight}


def _add_corpus_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--corpus", metavar="PATH", required=True, help="a file, a folder or a Hub data set")
    parser.add_argument("--split-long", action="store_true", help="split long documents into passages, not cut them")
    add_precision_option(parser)
    add_column_options(parser)


def _add_search_settings(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--ef-search", metavar="N", type=positive_int, help=f"HNSW's search breadth ({default})")
    parser.add_argument("--nprobe", metavar="N", type=positive_int, help=f"lists that IVF-PQ reads ({default})")


def _search_settings(arguments: argparse.Namespace) -> dict[str, int]:
    return {name: value for name in ("ef_search", "nprobe") if (value := getattr(arguments, name))}


def run_index(arguments: argparse.Namespace) -> None:
    if not (arguments.add or arguments.model):
        raise InputError("Give --model to build an index, or --add to extend the one in --output.")
    from ..retrieval import Index, add_documents, build_index

    options: dict[str, Any] = {
        "columns": columns_from(arguments),
        "kind": arguments.kind,
        "search_settings": _search_settings(arguments),
        "hybrid": arguments.hybrid,
        "precision": arguments.precision,
    }
    if arguments.add:
        if arguments.split_long and not Index.open(arguments.output).summary()["split_long"]:
            raise InputError(f"{arguments.output} was built without --split-long, and --add cannot change that.")
        index = add_documents(arguments.output, arguments.corpus, model=arguments.model, **options)
    else:
        index = build_index(
            arguments.model, arguments.corpus, arguments.output, split_long=arguments.split_long, **options
        )
    _print_summary(index.summary(), arguments)


def run_encode(arguments: argparse.Namespace) -> None:
    from ..retrieval import encode_corpus

    options = given(arguments, "split_long", "precision")
    summary = encode_corpus(
        arguments.model, arguments.corpus, arguments.output, columns=columns_from(arguments), **options
    )
    _print_summary(summary, arguments)


def run_search(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output and (output.is_dir() or (output.is_file() and not arguments.overwrite)):
        raise InputError(f"{output} exists. Choose another --output, or let --overwrite replace a file.")
    from ..corpora import read_queries, write_run
    from ..retrieval import Index

    queries = None if arguments.queries is None else read_queries(arguments.queries, columns_from(arguments))
    index = Index.open(
        arguments.index, arguments.model, exact=arguments.exact, search_settings=_search_settings(arguments)
    )
    if queries is None:
        hits = index.search(
            os.fsencode(arguments.query).decode(errors="replace"), arguments.top_k, **hybrid_options(arguments)
        )
        if output:
            write_run({"0": {hit.id: hit.score for hit in hits}}, output)
        _print_hits(hits, arguments.json)
        return
    run = index.search_many(queries, arguments.top_k, progress=True, **hybrid_options(arguments))
    if output:
        write_run(run, output)
        _print_summary({"queries": len(run), "hits": sum(map(len, run.values()))}, arguments)
    elif arguments.json:
        print_json({"run": run})
    else:
        for query_id, scores in run.items():
            for rank, (document_id, score) in enumerate(scores.items(), 1):
                print(_plain(query_id), rank, _plain(document_id), f"{score:.4f}", sep="\t")


def _print_hits(hits: list[Hit], as_json: bool) -> None:
    if as_json:
        print_json(
            {"hits": [{name: value for name, value in asdict(hit).items() if value is not None} for hit in hits]}
        )
        return
    for rank, hit in enumerate(hits, 1):
        text = _plain(hit.passage or hit.text)
        shown = text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
        print(f"{rank:>2}. {hit.score:.4f}  [{_plain(hit.id)}] {_plain(hit.title)}".rstrip())
        print(textwrap.fill(shown, 100, initial_indent="    ", subsequent_indent="    "))


def _print_summary(summary: dict[str, Any], arguments: argparse.Namespace) -> None:
    if not is_first_process():
        return
    summary = {"output": str(arguments.output)} | summary
    if arguments.json:
        print_json(summary)
    else:
        # Quotes show an empty prompt, and the space that ends one.
        quoted = {name: repr(value) for name, value in summary.items() if name.endswith(("prompt", "separator"))}
        print_table(["", "value"], [(name.replace("_", " "), value) for name, value in (summary | quoted).items()])


def _plain(text: str) -> str:
    """One line with nothing that a terminal would act on."""
    return CONTROLS_AND_SPACES.sub(" ", text).strip()
