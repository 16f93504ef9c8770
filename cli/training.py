"""The commands that make a model: demo, pretrain and convert."""

import argparse
import shlex
import textwrap
from dataclasses import asdict
from typing import Any

from ..modeling_cocondenser.errors import InputError
from ..recipes import usage
from ..recipes.plans import LAYOUTS, OBJECTIVES
from .columns import add_column_options, columns_from
from .common import (
    Commands,
    add_command,
    is_first_process,
    positive_int,
    positive_number,
    print_json,
    print_table,
    whole_number,
)

SHARED_OPTIONS = ("max_steps", "max_minutes", "batch_size", "learning_rate", "max_length", "seed", "config")
MORE_OPTIONS = (
    "Any field of TrainingArguments is an option too (--save-steps 100, --bf16), as are the model's settings "
    "(--temperature) and {own}. Running the same command again resumes."
)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "demo", "Run the whole job on Python's docstrings, in a few minutes.", run_demo)
    parser.add_argument("--output", default="cocondenser-demo", metavar="DIR", help="default: %(default)s")

    parser = add_training_command(commands, "pretrain", "Pre-train a backbone on raw text.", run_pretrain)
    parser.epilog = MORE_OPTIONS.format(own="the objective's (--mask-rate)")
    parser.add_argument("--corpus", required=True, metavar="PATH", help="a file, a folder or a Hub data set")
    parser.add_argument("--objective", choices=OBJECTIVES, help="default: cocondenser")
    parser.add_argument("--streaming", action="store_true", default=None, help="read the corpus once, as a stream")
    parser.add_argument("--general-corpus", metavar="PATH", help="the corpus for the first of two stages")
    parser.add_argument("--any-corpus", action="store_true", default=None, help="use a preset off its paper's corpus")
    add_column_options(parser)

    parser = add_command(commands, "convert", "Rewrite a Condenser, CoT-MAE or Tevatron checkpoint.", run_convert)
    add_model_and_output(parser)
    parser.add_argument("--layout", choices=LAYOUTS, help="default: detect")
    parser.epilog = "The model's settings are options too (--skip-from 6, --passage-max-length 256)."


def add_model_and_output(parser: argparse.ArgumentParser, holds: str = "ends up holding the final model") -> None:
    parser.add_argument("--model", required=True, metavar="M", help="a Hub name or a folder")
    parser.add_argument("--output", required=True, metavar="DIR", help=holds)
    parser.set_defaults(more_options=[])


def add_training_command(commands: Commands, name: str, summary: str, run: Any) -> argparse.ArgumentParser:
    parser = add_command(commands, name, summary, run)
    add_model_and_output(parser)
    parser.add_argument("--max-steps", type=positive_int, metavar="N", help="updates")
    parser.add_argument("--max-minutes", type=positive_number, metavar="N", help="the schedule fits itself to the time")
    parser.add_argument("--batch-size", type=positive_int, metavar="N", help="examples per update, over all processes")
    parser.add_argument(
        "--learning-rate", type=positive_number, metavar="RATE", help="default: to suit the model's size"
    )
    parser.add_argument("--max-length", type=positive_int, metavar="TOKENS", help="of a span or a passage")
    parser.add_argument("--seed", type=whole_number, metavar="N")
    parser.add_argument("--config", metavar="FILE|PRESET", help="options in YAML, or a paper's preset")
    return parser


def options_from(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The named arguments, and the `--name value`, `--name=value` and bare `--name` that argparse did not know."""
    options = {name: getattr(arguments, name) for name in names}
    awaiting = None
    for word in getattr(arguments, "more_options", ()):
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            options[name := flag.replace("-", "_")] = value if equals else True
            awaiting = None if equals else name
        elif awaiting:
            options[awaiting], awaiting = word, None
        else:
            raise InputError(f"Unexpected argument {word!r}; options look like --name value.")
    return options


def _print_result(arguments: argparse.Namespace, result: Any) -> None:
    if not is_first_process():
        return
    if arguments.json:
        return print_json(asdict(result))
    if result.after:
        rows = [(name, result.before.get(name, ""), value) for name, value in result.after.items()]
        print_table(("held-out documents", "before", "after"), rows)
    if result.after.get("probe_mrr", 0) < result.before.get("probe_mrr", 0):
        print("The probe fell: on this corpus the result retrieves worse than the starting model.")
    print_ending(result)
    print(f"Try: cocondenser finetune --model {shlex.quote(result.output)} --data BEIR_DIR --output DIR")


def print_ending(result: Any) -> None:
    from ..recipes.budget import in_words

    if result.pushed_to:
        print(f"Pushed to {result.pushed_to}")
    print(f"Trained for {result.steps} steps in {in_words(60 * result.minutes)}. The model is in {result.output}")


def run_pretrain(arguments: argparse.Namespace) -> None:
    options = options_from(arguments, *SHARED_OPTIONS, "objective", "streaming", "general_corpus", "any_corpus")
    config, general_corpus = options.pop("config"), options.pop("general_corpus")
    usage.check_pretraining(config, general_corpus, options)
    from ..recipes import pretrain

    options |= {"config": config, "general_corpus": general_corpus, "columns": columns_from(arguments)}
    result = pretrain(arguments.model, arguments.corpus, arguments.output, **options)
    _print_result(arguments, result)


def run_convert(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)
    usage.check_conversion(options)
    from ..recipes import convert

    result = convert(arguments.model, arguments.output, arguments.layout, **options)
    if arguments.json:
        return print_json(result)
    print(f"Read the {result['layout']} layout. The {result['class']} is in {result['output']}")


def run_demo(arguments: argparse.Namespace) -> None:
    from ..recipes import demo

    result = demo(arguments.output)
    if arguments.json:
        return print_json(asdict(result))
    names = list(result.metrics["BM25"])
    print_table(("test queries", *names), [(system, *values.values()) for system, values in result.metrics.items()])
    print(f'Search for "{result.query}":')
    for hit in result.hits:
        print(f"  {hit.score:.2f}  {hit.id}: {textwrap.shorten(hit.text, 70)}")
    print(f"\nThe model is in {result.model}")
    print(f'Try: cocondenser search --index {shlex.quote(result.index)} --query "..."')
