"""Makes absl flags from the engine's option classes, so that each setting is defined once."""

import json
import logging
import os
import re
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from absl import flags

from ..engine import OptionError, SamplingParams
from ..engine.common.checked import Options, unknown
from ..engine.common.engine_options import SIZES, EngineOptions
from ..engine.common.request_options import SAMPLING_SETTINGS
from ..engine.openai.requests import with_response_format
from ..model.base.errors import brief
from ..model.config.families import REFERENCE_MODEL
from .spellings import respelled

log = logging.getLogger("headrace")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# `--help` begins with those of these that a command has.
_COMMON = (
    "model",
    "prompt",
    "image",
    "input",
    "output",
    "template",
    "chat",
    "choices",
    "json_schema",
    "tasks",
    "host",
    "port",
    "system",
    "quantization",
    "temperature",
    "max_tokens",
)

Values = flags.FlagValues


class _Json(flags.ArgumentParser):
    def parse(self, argument: str) -> Any:
        try:
            return json.loads(argument)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON ({error})") from None


class _Size(flags.IntegerParser):
    def parse(self, argument: str | int) -> Any:
        """The option reads `auto` and `8k` itself."""
        return argument if re.fullmatch(r"auto|\d+[kKmMgG]", str(argument)) else super().parse(argument)


def new_flags() -> Values:
    """Each command has its own set, so that it accepts no flag that it would ignore."""
    values = flags.FlagValues()
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
    flags.DEFINE_bool("quiet", False, "Show only warnings and errors on stderr.", flag_values=values)
    return values


def define_json(values: Values, name: str, text: str) -> None:
    flags.DEFINE(_Json(), name, None, f"{text} JSON.", flag_values=values)


def define_model(values: Values) -> None:
    flags.DEFINE_string(
        "model",
        None,
        f"A Hub name or a folder, which may also stand alone. Unset: {DEFAULT_MODEL}.",
        flag_values=values,
    )


def define_engine(values: Values, *, adapters: bool = False) -> None:
    """A command that takes `adapters` must let its requests use them."""
    define_model(values)
    flags.DEFINE_integer("seed", None, "Makes the sampling repeatable.", flag_values=values)
    for name in SIZES:
        flags.DEFINE(_Size(), name, None, _help(EngineOptions, name), flag_values=values)
    if adapters:
        flags.DEFINE_multi_string("lora_modules", None, _help(EngineOptions, "lora_modules"), flag_values=values)
    flags.DEFINE_string("dtype", None, f"<auto|bfloat16|float32> {_help(EngineOptions, 'dtype')}", flag_values=values)
    flags.DEFINE_string("hf_token", None, _help(EngineOptions, "hf_token"), flag_values=values)
    define_fields(values, EngineOptions, [name for name in EngineOptions.model_fields if name != "lora_modules"])


def only_adapter(values: Values) -> str | None:
    """For a command whose requests can't choose among several."""
    names = list(EngineOptions(lora_modules=values.lora_modules).lora_modules or ())
    if len(names) > 1:
        raise OptionError("this command applies one adapter to everything; give --lora_modules once")
    return names[0] if names else None


def define_sampling(values: Values) -> None:
    define_fields(values, SamplingParams, SAMPLING_SETTINGS)
    define_json(values, "response_format", "The form of the answer, in OpenAI's terms.")


def _help(options: type[Options], name: str) -> str:
    field = options.model_fields[name]
    return f"{field.description}{'' if field.default in (None, []) else f' Default: {field.default}.'}"


def define_fields(values: Values, options: type[Options], only: Sequence[str] | None = None) -> None:
    """Flags default to None, which means unset: the defaults are the option class's, or the checkpoint's."""
    for name, field in options.model_fields.items():
        if name in values or name not in (only or [name]):
            continue
        kind = _plain(field.annotation)
        text = _help(options, name)
        if typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            kind = type(choices[0])
            text = f"<{'|'.join(map(str, choices))}> {text}"
        if typing.get_origin(kind) is list:
            entry = _plain(typing.get_args(kind)[0])
            entry = str if typing.get_origin(entry) is Literal else entry
            kind, text = list[entry], f"{text} Repeat the flag for more."  # type: ignore[valid-type]
        if define := _DEFINERS.get(kind):
            define(name, None, text, flag_values=values)
        else:
            define_json(values, name, text)


_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list[int]: flags.DEFINE_multi_integer,
    list[str]: flags.DEFINE_multi_string,  # absl's list flag would split a stop string at its commas
}


def _plain(annotation: Any) -> Any:
    """The type inside `Annotated[...]` and `... | None`."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Annotated or type(None) in arguments:
        return _plain(arguments[0])
    return annotation


def parse(values: Values, arguments: Sequence[str], *, vllm: bool = False) -> None:
    """Reads `--flagfile` too. With `vllm`, it takes a line that was written for `vllm serve`."""
    try:
        _, *stray = values(["headrace", *respelled(values, arguments, vllm=vllm)])
    except flags.UnrecognizedFlagError as error:
        raise OptionError(unknown([error.flagname], dict.fromkeys(values), prefix="--")[0]) from None
    except flags.Error as error:
        raise OptionError(str(error)) from None
    if stray:
        raise OptionError(f"stray word {brief(stray[0])}; {_place_for(stray[0], values)}")


def _place_for(word: str, values: Values) -> str:
    if word.lower() in ("true", "false", "0", "1"):
        return f"write a switch as --flag={word}"
    if word in values:
        return f"write --{word}"
    return f'give each value with its flag, as in --{"prompt" if "prompt" in values else "flag"}="a b"'


def describe(values: Values) -> str:
    common = [line for name in _COMMON if name in values for line in _described(values[name])]
    others = [
        line
        for name in values
        if name not in _COMMON and name == values[name].name
        for line in _described(values[name])
    ]
    others += ["  --flagfile", "      Read flags from a file, one a line: --flag=value or --flag value."]
    return "\n".join(["Common flags:", *common, "", "Other flags:", *others] if common else others)


def _described(flag: flags.Flag) -> list[str]:
    text = textwrap.wrap(flag.help or "", 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return [f"  --{'[no]' if flag.boolean else ''}{flag.name}", *text]


def given(values: Values, options: type[Options]) -> dict[str, Any]:
    """The settings of this class that the command line sets."""
    return {
        name: values[name].value for name in options.model_fields if name in values and values[name].value is not None
    }


def shown(values: Values) -> dict[str, Any]:
    """The engine's settings that the command line sets, for a report. The Hub's token is a secret."""
    return {name: value for name, value in given(values, EngineOptions).items() if name != "hf_token"}


def as_words(settings: Mapping[str, object]) -> list[str]:
    """For the command line of another command."""
    listed = [
        (name, each) for name, value in settings.items() for each in (value if isinstance(value, list) else [value])
    ]
    return [f"--{name}={each if isinstance(each, str) else json.dumps(each)}" for name, each in listed]


def engine_options(values: Values) -> dict[str, Any]:
    """The keywords for `LLM`, checked. With no `--seed`, each run draws afresh."""
    options: dict[str, Any] = {"seed": None} | given(values, EngineOptions)
    checked = EngineOptions(**options)
    return options | {"dtype": checked.dtype} if "dtype" in options else options  # so that float16 is warned of once


def sampling_settings(values: Values) -> dict[str, Any]:
    """The keywords for `SamplingParams`, checked before any model loads."""
    settings = given(values, SamplingParams)
    if values.response_format is not None:
        settings = with_response_format(settings, values.response_format)
    SamplingParams(**settings)
    return settings


def check_writable(path: str | None) -> None:
    """For a file that is written after long work."""
    if path is not None and (
        os.path.isdir(path or ".")
        or not os.access(path if os.path.exists(path) else os.path.dirname(path) or ".", os.W_OK)
    ):
        raise OptionError(f"can't write the file {brief(path, 200)}; check its name and its folder")


def model_name(values: Values) -> str:
    if values.model is not None:
        return values.model
    random = "random_weights" in values and values.random_weights
    has_images = any(flag in values and values[flag].value for flag in ("image", "image_column"))
    name = REFERENCE_MODEL if random else DEFAULT_MODEL
    if has_images:
        name = DEFAULT_IMAGE_MODEL
    log.info("No --model given, so using %s%s", "the shape of " if random else "", name)
    return name
