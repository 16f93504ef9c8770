"""What every command shares: its registration, and how results are printed."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """Register a command. `run` imports what it needs itself, so that `--help` stays instant."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.set_defaults(run_command=run)
    return parser


def add_card_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for the model card")
    group.add_argument("--license", metavar="ID", help="of the weights, such as apache-2.0; none is assumed")
    group.add_argument("--data-name", metavar="TEXT", help="what the card calls the last stage's training data")
    group.add_argument("--data-terms", metavar="TEXT", help="the terms of that data")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 0, not {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the named arguments that have a value, so that the others keep the function's defaults."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def is_first_process() -> bool:
    """Under a launcher every process has the result, and only the first one prints it."""
    return not int(os.environ.get("RANK", 0))


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table)
