import argparse
import atexit
import gc
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..modeling_cocondenser.errors import InputError
from . import adaptation, evaluation, finetuning, indexing, publishing, training
from .inputs import require_inputs


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def build_parser() -> Parser:
    parser = Parser(prog="cocondenser", description="Turn your own corpus into a dense retriever.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in (training, finetuning, adaptation, indexing, evaluation, publishing):
        group.add_commands(commands)
    return parser


def _collect_less_garbage() -> None:
    """torch and transformers import a million lasting objects. Full collections over them cost a second or two."""
    gc.set_threshold(2000, 10, 100)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours
        _collect_less_garbage()
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and not hasattr(arguments, "more_options"):
        parser.error(f"unrecognised arguments: {' '.join(unknown)}")
    arguments.more_options = unknown
    logger, handler = logging.getLogger("cocondenser"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        require_inputs(arguments)
        arguments.run_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return 141
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
    return 0
