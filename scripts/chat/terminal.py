"""The line editor of a chat, and the history of what was typed."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

log = logging.getLogger("headrace")


class Terminal:
    def __init__(self, commands: Sequence[str], keep_history: bool) -> None:
        self._editor: PromptSession[str] = PromptSession(
            ">>> ",
            prompt_continuation="... ",
            multiline=True,
            key_bindings=_keys(),
            history=_history() if keep_history else InMemoryHistory(),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            output=create_output(always_prefer_tty=True),  # stdout may be a file for the replies
        )

    def ask(self) -> str | None:
        """None after Ctrl-D."""
        while True:
            try:
                return self._editor.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return None


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add(Keys.Enter)
    @keys.add(Keys.ControlJ)
    def send(event: KeyPressEvent) -> None:
        if _in_a_paste(event):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add(Keys.Escape, Keys.Enter)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add(Keys.Tab, filter=Condition(lambda: not get_app().current_buffer.text.startswith("/")))
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


def _in_a_paste(event: KeyPressEvent) -> bool:
    """Terminals mark a paste, but not while a reply is printed. Then it shows in that more text has come already."""
    is_command = re.match(r"/\w+(\s|$)", event.current_buffer.text)
    return not is_command and any(press.data.isprintable() and press.data for press in event.key_processor.input_queue)


class _PrivateHistory(FileHistory):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        self._make_private()

    def _make_private(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        self._path.chmod(0o600)

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeEncodeError):  # a full disk must not end the conversation
            self._make_private()
            super().store_string(string)


def _history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "headrace", "history")
    try:
        return _PrivateHistory(path)
    except OSError as error:
        log.warning("What you type won't be kept: can't write %s (%s)", path, error.strerror)
        return InMemoryHistory()
