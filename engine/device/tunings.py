"""Finds, reads and writes a card's `tuning.json`."""

import hashlib
import json
import logging
import os
import re
from pathlib import Path

import pydantic

from ...model.base import disk
from ...model.base.errors import OptionError, explain
from ...model.kernels.pallas.tuning import Tuning

log = logging.getLogger("headrace")

_MOST_BYTES = 1 << 20


def place(card: str, cache: Path) -> Path:
    """Where `headrace bench card` leaves the tuning for cards of that name."""
    return cache / "cards" / re.sub(r"\W+", "-", card) / "tuning.json"


def installed(card: str, cache: Path) -> Tuning | None:
    """A file that can't be used costs a warning."""
    path = place(card, cache)
    if not os.path.exists(path):
        return None
    try:
        return read(path, card)
    except OptionError as error:
        log.warning("Using the default tuning, as %s", error)
        return None


def install(tuning: Tuning, card: str, cache: Path) -> Path | None:
    path = place(card, cache)
    try:
        write(tuning, path)
    except OSError as error:
        log.warning("Engines won't find this tuning, as %s can't be written: %s", path, error.strerror)
        return None
    return path


def write(tuning: Tuning, path: Path) -> None:
    """An engine that starts meanwhile finds the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with disk.replacing(path) as file:
        file.write(tuning.model_dump_json(indent=1).encode() + b"\n")


def digest(tuning: Tuning) -> str:
    return hashlib.sha256(tuning.model_dump_json().encode()).hexdigest()[:12]


def read(path: Path, card: str) -> Tuning:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise OptionError(f"the tuning file {path} can't be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise OptionError(f"the tuning file {path} is over the limit of 1 MiB")
    try:
        tuning = Tuning.model_validate(json.loads(content))
    except pydantic.ValidationError as error:
        raise OptionError(f"the tuning file {path} is not valid: {explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"the tuning file {path} is not JSON ({error})") from None
    if tuning.card not in (None, card):
        raise OptionError(f"the tuning file {path} is for {tuning.card}, and this is {card}; run headrace bench card")
    log.info("Using the tuning in %s", path)
    return tuning
