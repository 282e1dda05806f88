"""Fetching a demo's data."""

import os
import shutil
from pathlib import Path
from urllib.request import urlopen

from torchere.errors import add_note


def download_if_missing(url: str, path: Path) -> None:
    """The file appears only once it is whole."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with urlopen(url, timeout=60) as source, partial.open("wb") as target:
            shutil.copyfileobj(source, target)
        partial.replace(path)
    except OSError as error:
        add_note(error, f"Without a network, put a copy of {url} at {path}.")
        raise
    finally:
        partial.unlink(missing_ok=True)
