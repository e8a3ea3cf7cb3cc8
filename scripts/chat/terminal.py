"""The line editor of a chat, and the history of what was typed."""

import contextlib
import logging
import os
import re
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import is_dumb_terminal

from ..reading import stdin_is_ready

log = logging.getLogger("headrace")


@contextlib.contextmanager
def input_held() -> Iterator[None]:
    """Keeps what is typed or pasted between prompts as it is. A terminal that edits lines cuts them at 4,095 bytes."""
    before = termios.tcgetattr(sys.stdin)
    held = termios.tcgetattr(sys.stdin)
    held[tty.IFLAG] &= ~termios.ICRNL
    held[tty.LFLAG] &= ~(termios.ICANON | termios.ECHO)
    output = create_output(always_prefer_tty=True)
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, held)
        _mark_pastes(output)
        yield
    finally:
        with contextlib.suppress(termios.error, OSError):  # the terminal is gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
            output.disable_bracketed_paste()
            output.flush()


def _mark_pastes(output: Output) -> None:
    if not is_dumb_terminal():
        output.enable_bracketed_paste()
        output.flush()


class Terminal:
    def __init__(self, commands: Sequence[str], keep_history: bool) -> None:
        self._editor: PromptSession[str] = PromptSession(
            ">>> ",
            prompt_continuation="... ",
            multiline=True,
            key_bindings=_keys(commands),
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
            finally:
                _mark_pastes(self._editor.output)  # the editor turns that off as it ends


def _keys(commands: Sequence[str]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add(Keys.Enter)
    @keys.add(Keys.ControlJ)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        pressed = [press.key for press in (*event.previous_key_sequence, *event.key_sequence)]
        if pressed == [Keys.Enter, Keys.ControlJ]:  # the second half of a CRLF
            return
        if _more_has_come(event) and buffer.text.partition(" ")[0] not in commands:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add(Keys.Escape, Keys.Enter)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add(Keys.Tab, filter=Condition(lambda: not re.fullmatch(r"/\w*", get_app().current_buffer.text)))
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


def _more_has_come(event: KeyPressEvent) -> bool:
    """That is how a paste shows on a terminal that doesn't mark it."""
    return stdin_is_ready(0) or any(
        press.data and press.data.isprintable() for press in event.key_processor.input_queue
    )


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
