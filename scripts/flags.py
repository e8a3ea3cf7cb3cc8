"""Makes absl flags from the engine's option classes, so that each setting is defined once."""

import json
import logging
import os
import textwrap
import typing
from collections.abc import Sequence
from typing import Any, Literal

from absl import flags

from ..engine import OptionError, SamplingParams
from ..engine.openai import with_response_format
from ..engine.options import EngineOptions, Options, suggest
from ..model.config.families import REFERENCE_MODEL
from ..model.errors import brief

log = logging.getLogger("headrace")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Values = flags.FlagValues


class _Json(flags.ArgumentParser):
    def parse(self, argument: str) -> Any:
        try:
            return json.loads(argument)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON ({error})") from None


class _Length(flags.IntegerParser):
    def parse(self, argument: str | int) -> Any:
        return argument if argument == "auto" else super().parse(argument)


def new_flags() -> Values:
    """Each command has its own set, so that it accepts no flag that it would ignore."""
    values = flags.FlagValues()
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
    flags.DEFINE_bool("quiet", False, "Show only warnings and errors on stderr.", flag_values=values)
    return values


def define_json(values: Values, name: str, text: str) -> None:
    flags.DEFINE(_Json(), name, None, f"{text} JSON.", flag_values=values)


def define_model(values: Values) -> None:
    flags.DEFINE_string("model", None, f"A Hub name or a folder. Unset: {DEFAULT_MODEL}.", flag_values=values)


def define_engine(values: Values) -> None:
    define_model(values)
    flags.DEFINE_integer("seed", None, "Makes the sampling repeatable.", flag_values=values)
    flags.DEFINE(_Length(), "max_model_len", None, _help(EngineOptions, "max_model_len"), flag_values=values)
    define_fields(values, EngineOptions)


def define_sampling(values: Values) -> None:
    define_fields(values, SamplingParams)
    define_json(values, "response_format", "The form of the answer, in OpenAI's terms.")


def _help(options: type[Options], name: str) -> str:
    field = options.model_fields[name]
    return f"{field.description}{'' if field.default in (None, []) else f' Default: {field.default}.'}"


def define_fields(values: Values, options: type[Options], only: Sequence[str] | None = None) -> None:
    """Flags default to None, which means unset: the defaults are the option class's, or the checkpoint's."""
    for name, field in options.model_fields.items():
        if name in values or name not in (only or [name]):
            continue
        kind, text = _plain(field.annotation), _help(options, name)
        if typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            kind, text = type(choices[0]), f"<{'|'.join(map(str, choices))}> {text}"
        if typing.get_origin(kind) is list:
            kind, text = list[_plain(typing.get_args(kind)[0])], f"{text} Repeat the flag for more."  # type: ignore[misc]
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


def parse(values: Values, arguments: Sequence[str]) -> None:
    """Reads `--flagfile` too."""
    try:
        _, *stray = values(["headrace", *arguments])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        raise OptionError(
            f"--{name} is not a flag of this command{suggest(name, values, '--') or '; see --help'}"
        ) from None
    except (flags.Error, UnicodeDecodeError) as error:
        raise OptionError(str(error)) from None
    if stray:
        boolean = stray[0].lower() in ("true", "false", "0", "1")
        fix = f"write a switch as --flag={stray[0]}" if boolean else 'give each value with its flag, as in --flag="a b"'
        raise OptionError(f"stray word {brief(stray[0])}; {fix}")


def describe(values: Values) -> str:
    lines = []
    for name in values:
        flag = values[name]
        if name == flag.name:
            lines.append(f"  --{'[no]' if flag.boolean else ''}{name}")
            lines += textwrap.wrap(flag.help or "", 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, "  --flagfile", "      Read flags from a file, one a line."])


def given(values: Values, options: type[Options]) -> dict[str, Any]:
    """The settings of this class that the command line sets."""
    return {
        name: values[name].value for name in options.model_fields if name in values and values[name].value is not None
    }


def engine_options(values: Values) -> dict[str, Any]:
    """The keywords for `LLM`, checked. With no `--seed`, each run draws afresh."""
    options: dict[str, Any] = {"seed": None} | given(values, EngineOptions)
    EngineOptions(**options)
    return options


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
    name = REFERENCE_MODEL if random else DEFAULT_MODEL
    log.info("No --model given, so using %s%s", "the shape of " if random else "", name)
    return name
