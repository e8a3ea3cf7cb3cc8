"""Rewrites a command line as absl wants it: with its flagfiles, a model that stands alone, and vLLM's spellings."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from absl import flags

from ..engine.common import vllm_arguments
from ..engine.common.checked import refuse_all, unknown
from ..engine.common.porting import Table
from ..model.base.errors import OptionError
from . import flagfiles

_SHORT = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_SHORT |= {"q": "quantization", "sc": "speculative_config", "cc": "compilation_config", "ep": "enable_expert_parallel"}
_SWITCH = re.compile(r"(enable|disable|trust|enforce|use|skip|allow)_.*|.*_only|async_scheduling")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_MOST_FLAGFILES = 100
_VLLM = Table(*vllm_arguments.ENGINE.fates, *vllm_arguments.SERVER.fates)


def respelled(values: flags.FlagValues, arguments: Sequence[str], *, vllm: bool) -> list[str]:
    """Dashes may stand for underscores, and `--no-flag` for `--noflag`.

    With `vllm`, each of the flags of `vllm serve` meets its fate.
    """
    words = list(arguments)
    own: list[str] = []
    foreign: dict[str, Any] = {}
    files_read = 0
    while words:
        word = words.pop(0)
        if not (found := _FLAG.fullmatch(word)):
            own.append(word)
            continue
        name = found[1].replace("-", "_")
        name = _SHORT.get(name, name) if vllm else name
        value = found[2]
        if name.startswith("no_") and value is None:
            name = name.removeprefix("no_")
            value = "false"
        if name == "flagfile":
            (path,) = [value] if value is not None else _take(words, 1) or [""]
            if (files_read := files_read + 1) > _MOST_FLAGFILES:
                raise OptionError(f"the flagfile {path} includes itself, or there are more than {_MOST_FLAGFILES}")
            words[:0] = flagfiles.read(path, set(values))
        elif name in values:
            given = [value] if value is not None else [] if values[name].boolean else _take(words, 1)
            given += _take_values(words) if name == "lora_modules" else []
            own += [f"--{name}={each}" for each in given] or [f"--{name}"]
        elif vllm and not (name.startswith("no") and name[2:] in values):
            given = [value] if value is not None else [] if _SWITCH.fullmatch(name) else _take_values(words)
            name = name.partition(".")[0] if name.partition(".")[0] in _VLLM else name  # one key of a JSON flag
            foreign[name] = _parsed(given[0]) if len(given) == 1 else given or True
        else:
            own.append(f"--{name}" if value is None else f"--{name}={value}")
    alone = [word for word in own if _could_be_a_model(word) and (vllm or _looks_like_a_model(word, own))]
    if "model" in values and alone and not _names_a_model(own):
        own[own.index(alone[0])] = f"--model={alone[0]}"
    translated, refusals = _VLLM.port(foreign)
    refuse_all(refusals + unknown(translated, dict.fromkeys(values), prefix="--"))
    if foreign and not _names_a_model(own):  # one of them may have taken it for its value
        raise OptionError("give the model first, or with --model")
    return own + [f"--{name}={json.dumps(value)}" for name, value in translated.items()]


def _names_a_model(own: list[str]) -> bool:
    return any(word.startswith("--model=") for word in own)


def _could_be_a_model(word: str) -> bool:
    return not word.startswith("-") and word.lower() not in ("true", "false", "0", "1")


def _looks_like_a_model(word: str, words: list[str]) -> bool:
    """And not like the rest of a value that lacks its quotes, or like a message."""
    path = os.path.expanduser(word)
    if os.path.exists(path):
        return os.path.isdir(path) or word == words[0]
    return len(word.split()) == 1 and ("/" in word or word == words[0])


def _take(words: list[str], count: int) -> list[str]:
    taken = words[:count]
    del words[:count]
    return taken


def _take_values(words: list[str]) -> list[str]:
    """Those up to the next flag."""
    return _take(words, next((i for i, word in enumerate(words) if _FLAG.fullmatch(word)), len(words)))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
