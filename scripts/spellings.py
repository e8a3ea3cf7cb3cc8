"""What absl can't read: dashes in names, `--flag value` in a flagfile, a model that stands alone, and vLLM's flags."""

import itertools
import json
import os
import re
from collections.abc import Container, Sequence

from absl import flags

from ..engine.common import vllm_arguments
from ..engine.common.checked import refuse_all, unknown
from ..engine.common.porting import Table
from ..model.base.errors import OptionError, brief
from .reading import read_file

_SHORT = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}
_SHORT |= {"q": "quantization", "sc": "speculative_config", "cc": "compilation_config", "ep": "enable_expert_parallel"}
_SWITCH = re.compile(r"(enable|disable|trust|enforce|use|skip|allow)_.*|.*_only|async_scheduling")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_SPACED = re.compile(r"(--?[A-Za-z][\w.-]*)\s+(.*)")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'""")
_BY_MEDIA = "limit_mm_per_prompt", "mm_processor_kwargs", "media_io_kwargs"  # vLLM takes these a key at a time too
_MOST_FLAGFILES = 100
_VLLM = Table(*vllm_arguments.ENGINE.fates, *vllm_arguments.SERVER.fates)


def respelled(values: flags.FlagValues, arguments: Sequence[str], *, vllm: bool) -> list[str]:
    """Each value is joined to its flag, so that none is read as a flag. With `vllm`, its flags meet their fates."""
    words = list(arguments)
    own: list[str] = []
    foreign: dict[str, object] = {}
    by_key: dict[str, object] = {}
    files_read = itertools.count()
    while words:
        if not (found := _FLAG.fullmatch(word := words.pop(0))):
            own.append(word)
            continue
        name = found[1].replace("-", "_")
        name = _SHORT.get(name, name) if vllm else name
        given = [] if found[2] is None else [found[2]]
        if name.startswith("no_") and not given:
            name, given = name.removeprefix("no_"), ["false"]
        if not given and words and (name == "flagfile" or (name in values and not values[name].boolean)):
            given = [words.pop(0)]
        is_foreign = vllm and not (name == "flagfile" or name in values or name.removeprefix("no") in values)
        is_by_key = "." in name and name.partition(".")[0] in _BY_MEDIA and name.partition(".")[0] in values
        several = name == "lora_modules" or (vllm and name == "allowed_media_domains") or (is_by_key and not given)
        if several or (is_foreign and not given and not _SWITCH.fullmatch(name)):
            while words and not _FLAG.fullmatch(words[0]):
                given.append(words.pop(0))
        if name == "flagfile":
            if next(files_read) == _MOST_FLAGFILES:
                raise OptionError(f"the flagfile {given[0]} includes itself, or there are more than {_MOST_FLAGFILES}")
            words[:0] = _flagfile("".join(given), set(values))
        elif is_by_key:
            _set_within(by_key, name.split("."), _parsed(" ".join(given)))
        elif name == "limit_mm_per_prompt" and re.fullmatch(r"(\w+=\d+,?)+", "".join(given)):  # its older form
            by_key[name] = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", given[0])}
        elif is_foreign:
            name = name.partition(".")[0] if name.partition(".")[0] in _VLLM else name  # one key of a JSON flag
            foreign[name] = _parsed(given[0]) if len(given) == 1 else given or True
        else:
            own += [f"--{name}={each}" for each in given] or [f"--{name}"]
    named = any(word.startswith("--model=") for word in own)
    alone = [index for index in range(len(own)) if _is_a_model(own[index], expected=vllm, first=index == 0)]
    if "model" in values and alone and not named:
        own[alone[0]] = f"--model={own[alone[0]]}"
    translated, refusals = _VLLM.port(foreign)
    refuse_all(refusals + unknown(translated, dict.fromkeys(values), prefix="--"))
    if foreign and not (named or alone):  # one of them may have taken it for its value
        raise OptionError("give the model first, or with --model")
    return own + [f"--{name}={json.dumps(value)}" for name, value in (translated | by_key).items()]


def _set_within(mapping: dict[str, object], keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(inner := mapping.get(key), dict):
            inner = mapping[key] = {}
        mapping = inner
    mapping[keys[-1]] = value


def _flagfile(path: str, known: Container[str]) -> list[str]:
    """As words of a command line. `known` has the names of the command's flags."""
    words = []
    for line in map(str.strip, re.split("[\r\n]", read_file(path))):
        if not line or line.startswith(("#", "//")):
            continue
        if not (found := _SPACED.fullmatch(line)):
            words.append(line)
            continue
        flag, value = found.groups()
        if quoted := _QUOTED.fullmatch(value):
            value = quoted[1] or quoted[2] or ""
        elif any(name.replace("-", "_") in known for name in re.findall(r"(?<!\S)--(?:no-?)?([\w-]+)", value)):
            raise OptionError(f"{path} has two flags in the line {brief(line, 120)}; give each a line of its own")
        words.append(f"{flag}={value}")
    return words


def _is_a_model(word: str, expected: bool, first: bool) -> bool:
    """And not a switch's value, the rest of a value that lacks its quotes, or a message."""
    if word.startswith("-") or word.lower() in ("true", "false", "0", "1"):
        return False
    if word.lower().endswith(".gguf"):
        return True
    if os.path.exists(path := os.path.expanduser(word)):
        return expected or first or os.path.isdir(path)
    return expected or (len(word.split()) == 1 and (first or "/" in word))


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
