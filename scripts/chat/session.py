"""A chat in progress: sends messages, and carries out the commands that begin with a slash."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...engine import LLM, HeadraceError, RequestError
from ...engine.images.sources import scheme_of
from ...engine.llm import engine_of
from ...model.base.errors import ContextLengthError, brief
from .. import console, flags, stopwatch
from ..reading import image_url, read_file
from .conversation import Conversation
from .settings import ChatSettings

log = logging.getLogger("headrace")

# A path or a comment of C is no command, nor is a pasted text of several lines, unless it follows /system.
_COMMAND = re.compile(r"(/system)\s+((?s:.*))|(/[\w?=:-]+)(?:[ \t]+(.*?))?\s*")
_KEYS = """Enter sends, and Alt-Enter starts a new line. Ctrl-C clears the line, or stops a reply.
To send a text that looks like a command, begin it with a space."""


class Command(NamedTuple):
    run: Callable[[str], None]
    argument: str  # in brackets if it may be left out
    summary: str


class Session:
    def __init__(self, llm: LLM, values: flags.Values, conversation: Conversation, images: Sequence[str] = ()) -> None:
        self._llm = llm
        self._values = values
        self._settings = ChatSettings(llm, values)
        self._conversation = conversation
        self._unanswered: str | None = None  # the last message, if its reply was stopped or failed
        self._attached: list[str] = []
        self._images = list(images)  # the URLs of those for the next message
        if images:
            engine_of(llm).preparer.images.check()
        self._own_files: set[Path] = set()  # that hold this conversation, so /save may replace them
        self._over = False
        self.commands = {
            "/help": Command(self._help, "", "Show this list."),
            "/set": Command(
                self._set, "[NAME VALUE]", "Show the settings, or change one. The value default resets it."
            ),
            "/system": Command(
                self._system, "[TEXT]", "Show the system message, or set it. The text default resets it."
            ),
            "/file": Command(self._file, "PATH", "Send a text file with the next message."),
            "/image": Command(self._image, "PATH", "Send an image with the next message."),
            "/retry": Command(self._retry, "", "Answer the last message again."),
            "/save": Command(self._save, "PATH", "Write the conversation to a JSON file."),
            "/load": Command(self._load, "PATH", "Go on with a saved conversation, in place of this one."),
            "/clear": Command(self._clear, "", "Start again, with the same system message and settings."),
            "/exit": Command(self._exit, "", "Leave. So does Ctrl-D."),
        }

    def converse(self, ask: Callable[[], str | None]) -> None:
        """`ask` gives what the user typed, or None at the end of the input."""
        _say("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        while not self._over:
            try:
                text = ask()
                if text is None:
                    return
                stopwatch.restart()
                self._take(text)
            except KeyboardInterrupt:
                _say("\n(stopped; the conversation is as it was, and /retry asks again)")
            except HeadraceError as error:
                _say(f"headrace: error: {error}")

    def _take(self, text: str) -> None:
        if found := _COMMAND.fullmatch(text):
            self._carry_out(found[1] or found[3], (found[2] or found[4] or "").strip())
        elif text.strip():
            self.send(text.rstrip())

    def _carry_out(self, name: str, argument: str) -> None:
        if not (command := self.commands.get(name)):
            raise RequestError(
                f"{brief(name)} is not a command; /help lists them, and a space before it sends it as text"
            )
        optional = command.argument.startswith("[")
        if not optional and bool(argument) != bool(command.argument):
            raise RequestError(f"{name} takes {'a path' if command.argument else 'nothing after it'}")
        command.run(argument)

    def send(self, text: str) -> None:
        self._unanswered = text
        self._answer(self._conversation.with_message("user", "\n\n".join([*self._attached, text]), self._images))
        self._attached = []
        self._images = []

    def _answer(self, asked: Conversation) -> None:
        """The conversation changes only once the reply is whole."""
        fitted = self._fitted(asked)
        if dropped := fitted.turns_dropped - asked.turns_dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            log.warning(
                "The context of %d tokens is full, so the model no longer sees the oldest %s",
                self._llm.max_model_len,
                turns,
            )
        reply = console.reply(self._llm, self._prompt(fitted), self._settings.sampling(), self._values)
        self._conversation = fitted.with_message("assistant", reply)
        self._unanswered = None

    def _fitted(self, asked: Conversation) -> Conversation:
        """With room for a reply. A cut has the rest computed again, so it frees enough for many turns."""
        context = self._llm.max_model_len
        for_reply = min(self._settings.sampling().max_tokens or context, context // 4)
        if self._fits(asked, context - for_reply):
            return asked
        fitted = asked.shortened(lambda shorter: self._fits(shorter, context // 2))
        self._length(fitted)  # a message that is too long by itself is refused, and drops nothing
        return fitted

    def _fits(self, conversation: Conversation, tokens: int) -> bool:
        try:
            return self._length(conversation) <= tokens
        except ContextLengthError:
            return False

    def _length(self, conversation: Conversation) -> int:
        return len(engine_of(self._llm).preparer.prepare(self._prompt(conversation), self._settings.sampling()).tokens)

    def _prompt(self, conversation: Conversation) -> dict[str, object]:
        return {"messages": conversation.seen(), **self._settings.template()}

    # The commands

    def _help(self, _: str) -> None:
        for name, command in self.commands.items():
            _say(f"{name + ' ' + command.argument:19}{command.summary}")
        _say(_KEYS)

    def _set(self, argument: str) -> None:
        if argument:
            name, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
            if not value:
                raise RequestError("/set takes a name and a value, as in /set temperature 0.5")
            self._settings.change(name.lstrip("-").replace("-", "_"), value[0])
        _say(", ".join(f"{name}={json.dumps(value)}" for name, value in self._settings.current().items()))

    def _system(self, text: str) -> None:
        if text:
            self._conversation = dataclasses.replace(self._conversation, system=None if text == "default" else text)
        system = self._conversation.system
        _say("The system message is the model's own." if system is None else f"The system message is: {system}")

    def _file(self, argument: str) -> None:
        path = _path(argument)
        text = read_file(str(path))
        if not text.strip():
            raise RequestError(f"{path} is empty")
        self._attach(path, [*self._attached, f"{path.name}:\n{text}"], self._images)

    def _image(self, argument: str) -> None:
        name = argument if scheme_of(argument) else str(_path(argument))
        self._attach(name, self._attached, [*self._images, image_url(name)])

    def _attach(self, name: Path | str, texts: list[str], images: list[str]) -> None:
        tokens = self._length(Conversation(self._conversation.system).with_message("user", "\n\n".join(texts), images))
        self._attached = texts
        self._images = images
        _say(f"{name} will go with your next message, which has {tokens:,} tokens so far.")

    def _retry(self, _: str) -> None:
        if self._unanswered is not None:
            self.send(self._unanswered)
        elif (asked := self._conversation.without_reply()).messages:
            self._answer(asked)
        else:
            raise RequestError("there is no message to answer again")

    def _save(self, argument: str) -> None:
        path = _path(argument)
        target = Path(os.path.realpath(path))
        if os.path.exists(target) and target not in self._own_files:
            raise RequestError(f"{path} exists, and this conversation did not come from it; give another name")
        self._conversation.save(target)
        self._own_files.add(target)
        _say(f"Saved {len(self._conversation.messages)} messages to {path}.")

    def _load(self, argument: str) -> None:
        path = _path(argument)
        self._begin(Conversation.load(path))
        self._own_files.add(Path(os.path.realpath(path)))
        _say(f"Loaded {len(self._conversation.messages)} messages from {path}.")

    def _clear(self, _: str) -> None:
        self._begin(Conversation(self._conversation.system))
        _say("The conversation starts again.")

    def _begin(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._unanswered = None
        self._attached = []
        self._images = []
        self._own_files = set()

    def _exit(self, _: str) -> None:
        self._over = True


def _path(argument: str) -> Path:
    """As it is typed, or quoted as a terminal does with a file that is dropped on it."""
    if argument.startswith(("'", '"')) or "\\ " in argument:
        with contextlib.suppress(ValueError):
            (argument,) = shlex.split(argument)
    if "\0" in argument:
        raise RequestError(f"{brief(argument, 200)} is not a path")
    return Path(os.path.expanduser(argument))


def _say(text: str) -> None:
    print(text, file=sys.stderr)  # stdout is kept for replies
