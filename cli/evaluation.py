"""The `evaluate` and `compare` commands."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ..modeling_cocondenser.errors import InputError
from .columns import add_column_options, columns_from
from .common import Commands, add_command, positive_int, print_json, print_table
from .indexing import add_hybrid_options, add_precision_option, hybrid_options
from .inputs import require_source

if TYPE_CHECKING:
    from ..retrieval.scoring import Evaluation

logger = logging.getLogger(__name__)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", "Score a model or a run with trec_eval's measures.", _evaluate)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--model", help="a Hub name, a folder, or bm25")
    subject.add_argument("--run", help="a run file, such as `search --output` writes")
    _add_scoring_options(parser)
    parser.add_argument("--answers", metavar="PATH", help="questions with accepted answers, for Accuracy@k")
    parser.add_argument("--answer-patterns", action="store_true", help="the answers are regular expressions")
    parser.add_argument("--per-query", action="store_true", help="also print each query's values")
    search = parser.add_argument_group("with --model")
    search.add_argument("--output", metavar="RUN", help="save the run in a new file, for `compare`")
    search.add_argument("--top-k", type=positive_int, help="results per query (default: what the measures need)")
    search.add_argument("--split-long", action="store_true", help="score a long document by its best passage")
    add_hybrid_options(search)
    add_precision_option(search)
    add_column_options(parser)

    parser = add_command(commands, "compare", "Test whether runs differ from a baseline by more than noise.", _compare)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run files, the baseline first")
    _add_scoring_options(parser)
    parser.add_argument("--names", help="the runs' names, separated by commas (default: their file names)")
    parser.add_argument("--format", choices=["text", "markdown", "latex"], default="text", help="of the table")
    parser.add_argument("--report", metavar="FILE.html", help="also write a page with plots and example queries")
    parser.add_argument("--test", choices=["t", "randomization"], default="t", help="the paired test (default: t)")
    parser.add_argument("--alpha", type=float, default=0.05, help="the significance level (default: 0.05)")
    parser.add_argument("--missing-as-zero", action="store_true", help="accept runs that lack queries others have")
    add_column_options(parser)


def _add_scoring_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="BEIR_DIR", help="a collection: corpus, queries and judgements")
    parser.add_argument("--split", help="the split of --data (default: test)")
    parser.add_argument("--qrels", metavar="PATH", help="judgements, in place of those of --data")
    parser.add_argument("--queries", metavar="PATH", help="queries, in place of those of --data")
    parser.add_argument("--corpus", metavar="PATH", help="documents, in place of those of --data")
    parser.add_argument(
        "--metrics",
        help="from nDCG, RR, MAP, R, P, Success, Rprec, Bpref and Accuracy (default: nDCG@10,RR@10,R@100)",
    )
    parser.add_argument(
        "--relevance-level",
        type=positive_int,
        default=1,
        metavar="GRADE",
        help="the lowest relevant grade (default: 1)",
    )
    parser.add_argument("--exclude-self", action="store_true", help="leave out results that have the query's own id")


def _fill_from_collection(arguments: argparse.Namespace) -> None:
    """--data stands for whichever of --corpus, --queries and --qrels is not given."""
    from ..corpora import open_collection

    if arguments.data is None:
        if arguments.split is not None:
            raise InputError("--split chooses judgements from --data; pass --data too, or leave --split out.")
        return
    collection = open_collection(arguments.data, columns_from(arguments))
    arguments.corpus = arguments.corpus or collection
    arguments.split = arguments.split or "test"
    arguments.qrels = arguments.qrels or collection.qrels(arguments.split)
    arguments.queries = arguments.queries or collection.queries(arguments.split)


def _evaluate(arguments: argparse.Namespace) -> None:
    search = {"top_k": arguments.top_k, "split_long": arguments.split_long, "output": arguments.output}
    search |= hybrid_options(arguments) | {"precision": arguments.precision}
    if arguments.run is not None and any(search.values()):
        raise InputError(
            "--output, --top-k, --split-long, --precision and --hybrid steer a search; they go with --model, not --run."
        )
    require_source(arguments.run)
    from ..retrieval.evaluation import evaluate_model, evaluate_run

    _fill_from_collection(arguments)
    scoring = {
        "qrels": arguments.qrels,
        "metrics": arguments.metrics,
        "corpus": arguments.corpus,
        "columns": columns_from(arguments),
        "answers": arguments.answers,
        "answer_patterns": arguments.answer_patterns,
        "relevance_level": arguments.relevance_level,
        "exclude_self": arguments.exclude_self,
    }
    if arguments.run is not None:
        evaluation = evaluate_run(arguments.run, **scoring)
    else:
        queries = arguments.queries or arguments.answers  # a file of answers holds the questions too
        if arguments.corpus is None or queries is None:
            raise InputError("--model needs --data, or --corpus with --queries and --qrels, or with --answers.")
        evaluation = evaluate_model(arguments.model, queries=queries, **search, **scoring)
        evaluation.settings["model"] = arguments.model
    if arguments.data is not None:
        evaluation.settings["split"] = arguments.split
    if arguments.json:
        print_json(evaluation.to_dict(arguments.per_query))
    else:
        _print_evaluation(evaluation, arguments.per_query)


def _print_evaluation(evaluation: Evaluation, per_query: bool) -> None:
    from ..retrieval.tables import printable

    if per_query:
        print("query", *evaluation.metrics, sep="\t")
        for query, values in evaluation.per_query.items():
            print(printable(query), *(f"{values[name]:.4f}" for name in evaluation.metrics), sep="\t")
    print_table(["Measure", f"Mean of {evaluation.queries} queries"], evaluation.metrics.items())


def _compare(arguments: argparse.Namespace) -> None:
    runs = arguments.runs
    if arguments.names is not None:
        names = [name.strip() for name in arguments.names.split(",")]
        if not len(runs) == len(names) == len(set(names) - {""}):
            raise InputError(f"--names needs {len(runs)} different names separated by commas, one for each run.")
        runs = dict(zip(names, runs, strict=True))
    if arguments.qrels is None and arguments.data is None:
        raise InputError("There are no judgements to compare on; pass --qrels or --data.")
    from ..retrieval.comparison import compare
    from ..retrieval.evaluation_inputs import require_new_file

    if arguments.report is not None:
        require_new_file(arguments.report, "--report")
    _fill_from_collection(arguments)
    comparison = compare(
        runs,
        arguments.qrels,
        arguments.metrics,
        test=arguments.test,
        alpha=arguments.alpha,
        missing_as_zero=arguments.missing_as_zero,
        relevance_level=arguments.relevance_level,
        exclude_self=arguments.exclude_self,
    )
    if arguments.report is not None:
        page = comparison.to_html(arguments.queries, arguments.corpus, columns_from(arguments))
        Path(arguments.report).write_text(page, encoding="utf-8", errors="replace")
        logger.info("Wrote %s", arguments.report)
    if arguments.json:
        print_json(comparison.to_dict())
    else:
        formats = {"text": comparison.to_text, "markdown": comparison.to_markdown, "latex": comparison.to_latex}
        print(formats[arguments.format]())
