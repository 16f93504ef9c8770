"""Data sets on the Hugging Face Hub.

Their files are downloaded one at a time and read like local ones. No loading script is ever run, and no column's
type is guessed, which would turn the id "007" into 7.
"""

from __future__ import annotations

import re
from pathlib import Path

from ..modeling_cocondenser.errors import InputError
from .files import PROSE_SUFFIXES, TABLE_SUFFIXES, format_suffix
from .folders import Folder, in_natural_order

_NAME = re.compile(
    r"(?P<prefix>hf://datasets/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?"
    r"(?::(?P<config>[^:]*)(?::(?P<split>[^:]+))?)?",
    re.ASCII,
)
_FILE_SUFFIXES = (*TABLE_SUFFIXES, *PROSE_SUFFIXES, ".run", ".trec", ".qrels", ".zip", ".xlsx")
_TIMEOUT_SECONDS = 5


def match_hub_name(name: str) -> re.Match[str] | None:
    """The parts of `owner/name[@revision][:config[:split]]`. None if `name` is rather a mistyped path."""
    match = _NAME.fullmatch(name)
    if match is None or match["prefix"]:
        return match
    return None if Path(match["repo"]).parent.is_dir() or format_suffix(match["repo"]) in _FILE_SUFFIXES else match


def open_hub_folder(name: str) -> Folder | None:
    match = match_hub_name(name)
    if match is None:
        return None
    folder = _list_files(match["repo"], match["revision"])
    folder.config, folder.split, folder.is_on_hub = match["config"] or None, match["split"], True
    return folder


def _list_files(repo: str, revision: str | None) -> Folder:
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        info = api.dataset_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except errors.RevisionNotFoundError:
        raise InputError(f"The Hub data set {repo} has no revision {revision!r}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo}: no such file or folder, and no such data set on the Hub. For a private one, run `hf auth login`."
        ) from None
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of huggingface_hub
        raise InputError(
            f"{repo}: no such file or folder, and the Hub could not be asked for it ({type(error).__name__}). "
            f"To work offline, run `hf download {repo} --repo-type dataset --local-dir DIR` once and name that folder."
        ) from error

    def fetch(file: str) -> Path:
        try:
            return Path(api.hf_hub_download(repo, file, repo_type="dataset", revision=info.sha))
        except errors.GatedRepoError:
            raise InputError(f"{repo} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
        except Exception as error:
            raise InputError(f"{repo}/{file} could not be downloaded ({type(error).__name__}). Try again.") from error

    files = [sibling.rfilename for sibling in info.siblings or [] if not sibling.rfilename.startswith(".")]
    return Folder(repo, in_natural_order(files), fetch)
