"""The commands that hand a model to others: card, push and export."""

import argparse
from dataclasses import asdict

from ..model_cards import CARD_OPTIONS
from ..recipes.usage import check_card
from .common import Commands, add_card_options, add_command, given, print_json


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "card", "Rewrite a model's card, with a licence or results.", run_card)
    _add_folder_and_card_options(parser)
    parser.add_argument("--evaluate", metavar="BEIR_DIR", help="add results on this collection, beside BM25's")
    parser.add_argument("--evaluate-name", metavar="TEXT", help="what the card calls that collection")
    parser.add_argument("--split", default="test", help="default: %(default)s")
    parser.add_argument("--baseline", metavar="M", help="default: the Hub model that training started from")

    parser = add_command(commands, "push", "Publish a model, its code and its card on the Hugging Face Hub.", run_push)
    _add_folder_and_card_options(parser)
    parser.add_argument("repository", metavar="REPO", help="owner/name")
    parser.add_argument("--version", metavar="v1.0.0", help="a tag for this commit; it is never moved")
    parser.add_argument("--public", action="store_true", help="a new repository is private without this")
    parser.add_argument("--branch", default="main", help="default: %(default)s")
    parser.epilog = "The token is that of `hf auth login`, or HF_TOKEN."

    parser = add_command(commands, "export", "Write each tower of a dense retriever as an ONNX file.", run_export)
    parser.add_argument("--model", required=True, metavar="M", help="a Hub name or a folder")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--revision", metavar="VERSION", help="of a Hub model")


def _add_folder_and_card_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a saved model")
    add_card_options(parser)


def run_card(arguments: argparse.Namespace) -> None:
    check_card(arguments.evaluate, arguments.evaluate_name, arguments.baseline)
    from ..recipes.cards import update_card

    options = given(arguments, "evaluate", "evaluate_name", "split", "baseline")
    card = update_card(arguments.folder, **options, **given(arguments, *CARD_OPTIONS))
    if arguments.json:
        return print_json({"card": str(card)})
    print(f"The card is {card}")


def run_push(arguments: argparse.Namespace) -> None:
    from ..model_cards import push

    options = {"private": not arguments.public, "branch": arguments.branch, **given(arguments, *CARD_OPTIONS)}
    published = push(arguments.folder, arguments.repository, arguments.version, **options)
    if arguments.json:
        return print_json(asdict(published))
    visibility = "private" if published.private else "public"
    print(f"{len(published.files)} files are at {published.url}. The repository is {visibility}.")


def run_export(arguments: argparse.Namespace) -> None:
    from ..recipes.exporting import export_onnx

    exported = export_onnx(arguments.model, arguments.output, revision=arguments.revision)
    if arguments.json:
        return print_json(asdict(exported))
    print(f"The towers are in {exported.output}. Their vectors are within {exported.largest_error:.1e} of torch's.")
