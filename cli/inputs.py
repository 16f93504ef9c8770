"""A mistyped path or licence is refused before a command spends seconds on its imports."""

import argparse
import os

from ..model_cards import check_license
from ..modeling_cocondenser.errors import InputError
from .common import given

SOURCES = ("data", "corpus", "general_corpus", "titles_file", "train", "dev", "queries", "qrels", "answers", "evaluate")
MODELS = ("model", "teacher", "baseline", "folder")


def require_inputs(arguments: argparse.Namespace) -> None:
    """Each command looks for its own `--run`, after the options that conflict with it."""
    for source in [*given(arguments, *SOURCES).values(), *getattr(arguments, "runs", ())]:
        require_source(source)
    for option, model in given(arguments, *MODELS).items():
        if not os.path.isdir(model) and (option == "folder" or model.startswith((".", "/", "~"))):
            raise InputError(f"{model}: no such model folder.")
    check_license(getattr(arguments, "license", None))


def require_source(source: str | None) -> None:
    """Whatever may be a name on the Hub is left to the command."""
    if source is not None and not os.path.exists(source):
        from ..corpora.hub import match_hub_name
        from ..corpora.sources import locate

        if not match_hub_name(source):
            locate(source)  # it also knows patterns and DIR:config, and raises for anything else
