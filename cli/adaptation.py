"""The `adapt` command."""

from __future__ import annotations

import argparse
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..model_cards import CARD_OPTIONS
from ..recipes.plans import DEFAULT_MINUTES
from ..recipes.usage import check_adaptation
from .columns import add_column_options, columns_from
from .common import Commands, add_card_options, add_command, given, print_json, print_table

if TYPE_CHECKING:
    from ..recipes.adaptation import AdaptationResult

OPTIONS = ("model", "max_minutes", "keep_vectors", "data", "split", "strength", "split_long")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "adapt", "Make a retriever better on your corpus, with no labels.", run_adapt)
    parser.add_argument("--corpus", metavar="PATH", help="a file, a folder or a Hub data set")
    parser.add_argument("--output", metavar="DIR", required=True, help="the model, with its index in DIR/index")
    parser.add_argument("--model", metavar="M", help="a Hub name or a folder (default: by the corpus's languages)")
    parser.add_argument(
        "--max-minutes",
        type=float,
        default=DEFAULT_MINUTES,
        metavar="N",
        help="encoding included (default: %(default)g)",
    )
    parser.add_argument(
        "--keep-vectors", action="store_true", help="change the query side only, so that stored vectors stay valid"
    )
    parser.add_argument("--data", metavar="BEIR_DIR", help="a collection whose judgements check the result")
    parser.add_argument("--split", help="the split of --data (default: dev, or else train)")
    parser.add_argument(
        "--strength", type=float, metavar="X", help="of the lexical evidence (default: 1, or 0 for mixed languages)"
    )
    parser.add_argument(
        "--split-long", action=argparse.BooleanOptionalAction, help="split long documents into passages (the default)"
    )
    add_card_options(parser)
    add_column_options(parser)


def run_adapt(arguments: argparse.Namespace) -> None:
    check_adaptation(arguments.corpus, arguments.data, arguments.split, arguments.max_minutes, arguments.strength)
    from ..recipes.adaptation import adapt

    options = given(arguments, *OPTIONS, *CARD_OPTIONS)
    result = adapt(arguments.corpus, arguments.output, columns=columns_from(arguments), **options)
    if arguments.json:
        print_json(asdict(result))
    else:
        _print_result(result, arguments.corpus or arguments.data)


def _print_result(result: AdaptationResult, corpus: str) -> None:
    from ..recipes.adaptation import describe_check
    from ..recipes.budget import in_words

    print(f"Started from {result.model}.", *result.steps, sep="\n")
    if result.check:
        rows = [(name, before, result.after[name]) for name, before in result.before.items()]
        print_table((f"dense search, {result.check}", "before", "after"), rows)
        print(describe_check(result))
    if not result.vectors_changed:
        print("Passage vectors are unchanged: those that the starting model made stay valid.")
    elif result.dimension == result.starting_dimension:
        print("Stored passage vectors must be made again.")
    else:
        sizes = f"{result.dimension} dimensions, where the starting model's have {result.starting_dimension}"
        print(f"Stored passage vectors must be made again: they now have {sizes}.")
    print(f"Took {in_words(60 * result.minutes)}. The model is in {result.output}")
    if result.index:
        print(f'Try: cocondenser search --index {shlex.quote(result.index)} --query "..."')
    else:
        words = ["--model", result.output, "--corpus", corpus, "--output", f"{result.output}/index"]
        words += ["--split-long"] * result.split_long
        print(f"There was no time for an index. To make it: cocondenser index {shlex.join(words)}")
