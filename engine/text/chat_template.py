"""Renders a conversation with a checkpoint's Jinja template, in a sandbox. Messages are only ever data."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn, cast

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from ...checkpoints.files import MORE_TEMPLATES, Source
from ...model.base.errors import CheckpointError, RequestError, brief
from . import conversation
from .conversation import Message
from .markup import IMAGE_PLACEHOLDERS, NO_MARKUP, Markup

_CUT = "\0headrace: the reply goes on from here\0"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ARGUMENTS = frozenset(("messages", "tools", "add_generation_prompt"))
_TRUSTED_ROLES = ("system", "developer", "assistant", "gpt", "model")  # their messages may hold markup
# For a template that has no variable for it.
_VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Give thorough, detailed answers."}


def find_templates(source: Source, settings: Mapping[str, Any]) -> dict[str, str]:
    """A checkpoint's templates by name. `settings` is tokenizer_config.json, which a template's own file overrides."""
    folder = source.folder
    more = {Path(name).stem: source.text(name) for name in source.small_files(MORE_TEMPLATES)}
    if source.has("chat_template.jinja"):
        return more | {"default": source.text("chat_template.jinja")}
    found = settings.get("chat_template") or source.json("chat_template.json").get("chat_template") or []
    try:
        listed = {"default": found} if isinstance(found, str) else {t["name"]: t["template"] + "" for t in found}
    except (TypeError, KeyError):
        raise CheckpointError(f"{folder}: chat_template must be text, or a list of names and templates") from None
    return listed | more


class ChatTemplate:
    def __init__(
        self,
        templates: Mapping[str, str],
        special_tokens: Mapping[str, str],
        markup: Markup = NO_MARKUP,
        *,
        legacy: bool = False,
    ) -> None:
        self._markup = markup
        self._placeholders = Markup(markup.tokens.intersection(IMAGE_PLACEHOLDERS.values()))
        self._legacy = legacy
        self.templates = templates
        self._special_tokens = special_tokens
        self.replaced = False

    def replace(self, source: str) -> None:
        """With the user's own, for requests with tools too."""
        self.templates = {"default": source}
        self.replaced = True

    def source(self, *, with_tools: bool) -> str:
        return (with_tools and self.templates.get("tool_use")) or self.templates.get("default", "")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        verbosity: str | None = None,
        images: list[object] | None = None,
    ) -> str:
        """Markup in users' and tools' messages, and in `documents`, comes out quoted.

        `images` gets the sources of the conversation's images, in the order of their placeholders.
        """
        tools = conversation.plain_tools(tools)
        source = chat_template or self.source(with_tools=bool(tools))
        if not source or not isinstance(source, str):
            raise RequestError("this model has no chat template; send it a plain prompt, or use an instruct model")
        sources: list[object] = []
        plain = self._marked(conversation.plain_messages(messages, source, sources, self._legacy))
        if tools and not _reads_tools(source):
            raise RequestError("this model's chat template has no place for tools; describe them in a message instead")
        if not isinstance(add_generation_prompt, bool) or not isinstance(continue_final_message, bool):
            raise RequestError("add_generation_prompt and continue_final_message must be true or false")
        if continue_final_message and add_generation_prompt:
            raise RequestError("continue_final_message needs add_generation_prompt=False")
        variables = {
            "documents": None,
            **self._special_tokens,
            **_thinking_variables(source, enable_thinking, reasoning_effort),
            **_own_variables(chat_template_kwargs),
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        (variables["documents"],) = self._markup.marked([variables["documents"]])
        if verbosity not in (None, *_VERBOSITY):
            raise RequestError(f"verbosity={brief(verbosity)} must be one of {', '.join(_VERBOSITY)}")
        if verbosity and "verbosity" in source:
            variables.setdefault("verbosity", verbosity)
        elif verbosity and _VERBOSITY[verbosity]:
            plain = conversation.with_instruction(plain, _VERBOSITY[verbosity])
        if continue_final_message:
            plain[-1]["content"] = conversation.as_text(plain[-1]["content"]) + _CUT + " "  # the space shows a trim
        text, spelled = _render(source, variables, plain)
        if images is not None:
            images += [sources[index] for index in conversation.image_order(spelled)]
        if not continue_final_message:
            return self._markup.unmarked(text)
        before, found, after = text.rpartition(_CUT)
        if not found:
            raise RequestError("the chat template leaves out the final message, so it can't be continued")
        return self._markup.unmarked(before if after.startswith(" ") else before.rstrip())

    def _marked(self, messages: list[Message]) -> list[Message]:
        """Gemma 4 also takes tools' results as a field of the assistant's message."""
        parts = []
        for message in messages:
            trusted = message["role"] in _TRUSTED_ROLES
            parts.append({key: value for key, value in message.items() if not trusted or key == "tool_responses"})
        marked = cast(list[Message], self._markup.marked(parts))
        for message, part in zip(messages, marked, strict=True):
            if "content" not in part and self._placeholders.tokens:  # only an image's part makes one, in any message
                (part["content"],) = self._placeholders.marked([message["content"]])
        return [message | part for message, part in zip(messages, marked, strict=True)]


def _reads_tools(source: str) -> bool:
    """Phi-4's template has the word, but only as a key of the system message."""
    return bool(re.search(r"""(?<![\w.'"])tools(?![\w'"])""", source))


def _own_variables(given: Any) -> dict[str, Any]:
    """Templates ask whether a variable is defined, so one that is null or an empty list must not be."""
    if not isinstance(given, Mapping | None):
        raise RequestError(f"chat_template_kwargs must be a mapping, not {brief(given)}")
    variables = {key: value for key, value in (given or {}).items() if value is not None and value != []}
    if taken := _ARGUMENTS & variables.keys():
        raise RequestError(f"{min(taken)} is an argument of its own, and can't be in chat_template_kwargs")
    return variables


def _thinking_variables(source: str, enabled: Any, effort: Any) -> dict[str, Any]:
    """Most templates know no levels of effort. To them, `none` turns thinking off and any other turns it on."""
    has_switch = "enable_thinking" in source
    variables = {}
    if effort:
        if effort not in _EFFORTS:
            raise RequestError(f"reasoning_effort={brief(effort)} must be one of {', '.join(_EFFORTS)}")
        variables["reasoning_effort"] = _nearest_effort(source, effort)
        if enabled is None and (has_switch or (effort == "none" and "reasoning_effort" not in source)):
            enabled = effort != "none"
    if enabled is None:
        return variables
    if not isinstance(enabled, bool):
        raise RequestError(f"enable_thinking must be true or false, not {brief(enabled)}")
    if not has_switch and (enabled or "<think>" in source):
        raise RequestError(
            "this model's chat template has no switch for thinking; leave enable_thinking and reasoning_effort unset"
        )
    return variables | {"enable_thinking": enabled}


@functools.lru_cache(maxsize=64)
def _nearest_effort(source: str, effort: str) -> str:
    """A template may refuse all but its own few levels. Of two that are as near, the higher is taken."""
    if effort == "none" and "enable_thinking" in source:
        return effort
    wanted = _EFFORTS.index(effort)
    levels = sorted(_EFFORTS[1:], key=lambda level: abs(_EFFORTS.index(level) - wanted - 0.25))
    for level in dict.fromkeys((effort, *levels)):
        with contextlib.suppress(RequestError):
            _render(source, {"reasoning_effort": level, "tools": None}, [{"role": "user", "content": "a"}])
            return level
    return effort


def _render(source: str, variables: Mapping[str, Any], messages: list[Message]) -> tuple[str, list[Message]]:
    """With the spelling of the messages that the template took."""
    refusals = []

    def attempt(messages: list[Message]) -> str | None:
        if _reads_only_parts(source):
            messages = list(map(_in_parts, messages))
        try:
            return _compile(source).render({**variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail as one does
            refusals.append(str(error))
            return None

    reason = None
    for spelling in conversation.spellings(messages):
        text = attempt(conversation.fitted(spelling, attempt))
        if text is not None:
            return text, spelling
        reason = reason or refusals[-1]
    raise RequestError(f"the chat template refused the conversation: {NO_MARKUP.unmarked(reason or '')}")


@functools.lru_cache(maxsize=16)
def _reads_only_parts(source: str) -> bool:
    """Some of SmolVLM's templates go through a text letter by letter, and write none."""

    def writes(message: Message) -> bool:
        try:
            return _CUT in _compile(source).render({"messages": [message]})
        except Exception:  # as in `_render`
            return False

    message = {"role": "user", "content": _CUT}
    return not writes(message) and writes(_in_parts(message))


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark the assistant's text for trainers. The mark changes nothing in the output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    """The settings and helpers that templates are written against. Jinja's own `tojson` would escape HTML."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(source)
