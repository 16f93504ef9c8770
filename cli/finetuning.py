"""The commands that learn from judged queries, or reorder a run: finetune, mine, rerank and protocol."""

import argparse
import shlex
from dataclasses import asdict
from typing import Any

from ..modeling_cocondenser.errors import InputError
from ..recipes import usage
from ..recipes.plans import DEPTH, POOL, RANKERS
from ..trainers.limits import TUNINGS
from .columns import add_column_options, columns_from
from .common import Commands, add_command, given, is_first_process, positive_int, print_json, print_table, whole_number
from .indexing import add_precision_option
from .inputs import require_source
from .training import (
    MORE_OPTIONS,
    SHARED_OPTIONS,
    add_model_and_output,
    add_training_command,
    options_from,
    print_ending,
)

TUNING_HELP = f"{', '.join(TUNINGS)}, or two such as prefix,ss-lora"


def add_commands(commands: Commands) -> None:
    parser = add_training_command(commands, "finetune", "Fine-tune a ranker on queries and passages.", run_finetune)
    parser.epilog = MORE_OPTIONS.format(own="the tuning's (--lora-rank)")
    _add_sources(parser)
    parser.add_argument("--dev", metavar="PATH", help="with --train: development rows (default: some are held out)")
    parser.add_argument("--rounds", type=positive_int, metavar="N", help="2 mines negatives and trains again")
    parser.add_argument(
        "--negatives", type=whole_number, metavar="PER_QUERY", help="hard ones (default: 1, or 7 within groups)"
    )
    parser.add_argument("--ranker", choices=RANKERS, help="default: what the model is already, or else dense")
    parser.add_argument("--tuning", metavar="NAME", help=f"{TUNING_HELP} (default: full)")
    parser.add_argument("--loss", choices=("contrastive", "triplet", "distill"), help="default: contrastive")
    parser.add_argument("--teacher", metavar="M", help="a cross-encoder to distil")

    parser = add_command(commands, "mine", "Find hard negatives for training queries.", run_mine)
    parser.add_argument("--model", required=True, metavar="M", help="a retriever's Hub name or folder, or bm25")
    parser.add_argument("--output", required=True, metavar="FILE.jsonl", help="rows for finetune --train")
    _add_sources(parser)
    parser.add_argument("--split", help="with --data (default: train)")
    parser.add_argument("--negatives", type=positive_int, default=POOL, metavar="PER_QUERY", help=f"default: {POOL}")
    parser.add_argument(
        "--depth",
        type=positive_int,
        default=DEPTH,
        metavar="N",
        help=f"the hits they are drawn from (default: {DEPTH})",
    )
    parser.add_argument("--keep-negatives", action="store_true", help="add to the rows' own negatives")
    parser.add_argument("--teacher", metavar="M", help="a cross-encoder whose scores are written too")
    parser.add_argument("--seed", type=int, metavar="N")
    add_precision_option(parser)

    parser = add_command(commands, "rerank", "Reorder the candidates of a run.", run_rerank)
    parser.add_argument("--model", required=True, metavar="M", help="a ranker of ours, or any cross-encoder")
    parser.add_argument("--run", required=True, metavar="RUN", help="a TREC run")
    parser.add_argument("--output", required=True, metavar="RUN")
    texts = parser.add_mutually_exclusive_group(required=True)
    texts.add_argument("--data", metavar="BEIR_DIR", help="the collection that holds the texts")
    texts.add_argument("--corpus", metavar="PATH")
    parser.add_argument("--queries", metavar="PATH", help="needed with --corpus")
    parser.add_argument("--split", default="test", help="with --data, where each split has its own queries or corpus")
    parser.add_argument("--top-k", type=positive_int, default=100, metavar="K", help="per query (default: 100)")
    parser.add_argument("--split-long", action="store_true", help="score a long document by its best passage")
    add_precision_option(parser)
    add_column_options(parser)

    parser = add_command(commands, "protocol", "Compare rankers and tunings by cross-validation.", run_protocol)
    add_model_and_output(parser, "holds each fold's result, and table.md")
    parser.add_argument("--data", required=True, metavar="BEIR_DIR")
    parser.add_argument("--split", help="the judgements that are cut into folds (default: test)")
    parser.add_argument("--run", metavar="RUN", help="the candidates (default: BM25's)")
    parser.add_argument("--rankers", nargs="+", choices=RANKERS, help="default: the paper's three")
    parser.add_argument("--tunings", nargs="+", metavar="NAME", help=f"{TUNING_HELP} (default: the paper's eleven)")
    parser.add_argument("--config", metavar="FILE", help="options in YAML")
    parser.epilog = (
        "Also --folds, --seeds, --epochs, --later-epochs, --updates, --top-k and most of finetune's options."
    )
    add_column_options(parser)


def _add_sources(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", metavar="BEIR_DIR", help="a collection with a train split")
    source.add_argument("--train", metavar="PATH", help="training rows")
    parser.add_argument("--corpus", metavar="PATH", help="with --train: to search for negatives, and to look up ids")
    parser.add_argument("--queries", metavar="PATH", help="with --train: to look up query ids")
    add_column_options(parser, training=True)


def _sources(arguments: argparse.Namespace) -> dict[str, Any]:
    sources = given(arguments, "train", "corpus", "queries", "dev")
    if arguments.data is not None and sources:
        from ..corpora.task import check_sources

        check_sources(arguments.data, None, *sources.values())
    return sources


def run_finetune(arguments: argparse.Namespace) -> None:
    names = ("rounds", "negatives", "ranker", "tuning", "loss", "teacher")
    options = options_from(arguments, *SHARED_OPTIONS, *names)
    config, sources = options.pop("config"), _sources(arguments)
    usage.finetuning_options(config, options)
    from ..model_cards import STARTING_MODEL
    from ..recipes import finetune
    from ..recipes.stages import ranker_of

    options |= sources | {"config": config, "columns": columns_from(arguments)}
    result = finetune(arguments.model, arguments.data, arguments.output, **options)
    if not is_first_process():
        return
    if arguments.json:
        return print_json(asdict(result))
    if result.development:
        table = result.development.items()
        rows = [(name, *values.values(), "saved" if name == result.kept else "") for name, values in table]
        print_table(("", *result.after, ""), rows)
        print(result.development_note)
        before, after = (next(iter(values.values())) for values in (result.before, result.after))
        if result.kept == STARTING_MODEL:
            print("Training did not improve on the starting model, so the starting model is what was saved.")
        elif after < before:
            print("The saved model is worse than the starting model on these queries.")
    else:
        print("There were no development queries, so the last step's model was saved unchecked.")
    print_ending(result)
    model = shlex.quote(result.output)
    if ranker_of(result.output) == "dense":
        print(f"Try: cocondenser index --model {model} --corpus PATH --output DIR")
    else:
        print(f"Try: cocondenser rerank --model {model} --run RUN --data BEIR_DIR --output NEW_RUN")


def run_mine(arguments: argparse.Namespace) -> None:
    names = ("split", "negatives", "depth", "keep_negatives", "teacher", "seed", "precision")
    options = _sources(arguments) | given(arguments, *names)
    usage.check_mining(arguments.output, arguments.negatives, arguments.depth)
    from ..recipes import mine

    result = mine(arguments.model, arguments.data, arguments.output, columns=columns_from(arguments), **options)
    if is_first_process() and arguments.json:
        print_json(asdict(result))
    elif is_first_process():
        short = f" ({result.short_of_negatives:,} got fewer than were asked for)" if result.short_of_negatives else ""
        print(f"{result.negatives:,} negatives for {result.queries:,} queries{short} are in {result.output}")


def run_rerank(arguments: argparse.Namespace) -> None:
    if arguments.corpus and not arguments.queries:
        raise InputError("With --corpus, name the queries' texts with --queries.")
    require_source(arguments.run)
    from ..corpora import open_collection, write_run
    from ..retrieval.evaluation_inputs import require_new_file
    from ..retrieval.reranking import rerank

    require_new_file(arguments.output, "--output")
    corpus, queries, columns = arguments.corpus, arguments.queries, columns_from(arguments)
    if arguments.data:
        collection = open_collection(arguments.data, columns)
        corpus, queries = collection.documents(arguments.split), queries or collection.all_queries(arguments.split)
    options = given(arguments, "split_long", "precision")
    options["columns"] = columns if arguments.corpus else None
    run = rerank(arguments.model, arguments.run, corpus, queries, arguments.top_k, **options)
    if is_first_process():
        write_run(run, arguments.output)
        counts = {"queries": len(run), "pairs": sum(map(len, run.values()))}
        if arguments.json:
            return print_json({"output": arguments.output, **counts})
        print(f"Reranked {counts['pairs']:,} candidates of {len(run):,} queries into {arguments.output}")


def run_protocol(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)
    usage.protocol_options(arguments.config, arguments.tunings or (), options)
    options |= given(arguments, "split", "run", "rankers", "tunings", "config")
    require_source(arguments.run)
    from .. import recipes

    inputs = (arguments.model, arguments.data, arguments.output)
    result = recipes.run_protocol(*inputs, columns=columns_from(arguments), **options)
    if is_first_process() and arguments.json:
        print_json(asdict(result))
    elif is_first_process():
        print(result.table().replace("\\", ""), "Better than full tuning: * p <= 0.05, ** p <= 0.01", sep="\n")
