"""A checkpoint's files from a folder or from the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..config import read_config
from . import folder
from .formats import ABSENT, CONFIG, Files, shard_names, weight_names

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@contextmanager
def locate(source: str | os.PathLike[str], **options: Any) -> Iterator[Files]:
    """A folder wins over a Hub id of the same name. `options` are those of `hf_hub_download`."""
    path = Path(source).expanduser()
    if path.is_dir():
        with folder.reading(path) as files:
            yield files
    elif path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG} and the weights")
    elif isinstance(source, str) and _REPO_ID.fullmatch(source):
        yield _download(source, options)
    else:
        raise FileNotFoundError(f"there is no folder {path}")


def _download(repo_id: str, options: dict[str, Any]) -> Files:
    from huggingface_hub import errors, hf_hub_download

    try:
        config = Path(hf_hub_download(repo_id, CONFIG, **options))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(f"{repo_id} is not a folder, and the Hub gave no {CONFIG} for it: {error}") from error
    read_config(config)  # refuse another architecture before its weights are fetched

    # The cache keeps a file in snapshots/<commit>/. The branch may move, but the weights must be of that commit.
    options = options | {"revision": config.parent.name}
    for name in weight_names(config):
        try:
            weights = Path(hf_hub_download(repo_id, name, **options))
            break
        except errors.EntryNotFoundError as error:
            absent = error
    else:
        raise FileNotFoundError(f"{repo_id} gave {ABSENT}: {absent}") from absent
    try:
        shards = [Path(hf_hub_download(repo_id, shard, **options)) for shard in shard_names(weights)]
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(f"{repo_id} lacks a shard that {name} lists: {error}") from error
    return Files(config, weights, tuple(shards))
