"""The chat: its keys through a real pseudo-terminal, and its commands in this process."""

import json
import os
import pty
import subprocess
import sys
import termios

import pytest
import tiny
from headrace.scripts import chat, flags
from headrace.scripts.chat.conversation import Conversation
from headrace.scripts.chat.session import Session
from pexpect import fdpexpect

SAY_A = ["--temperature=0", '--logit_bias={"65": 100}', "--max_tokens=8", "--output_format=json"]
UP, ALT_ENTER = "\x1b[A", "\x1b\r"


def messages_of(line):
    """A reply's prompt, as the roles and texts that the tiny models' template was given."""
    turns = json.loads(line)["prompt"].split("<|im_start|>")[1:-1]
    return [tuple(turn.rpartition("<|im_end|>")[0].split("\n", 1)) for turn in turns]


class Terminal:
    """`headrace chat`, with its replies sent to a file."""

    def __init__(self, model, folder):
        self.replies = folder / "replies"
        arguments = [sys.executable, "-m", "headrace.scripts.main", "chat", str(model), *SAY_A]
        arguments += [f"--{name}={value}" for name, value in tiny.OPTIONS.items()]
        environment = os.environ | {"XDG_STATE_HOME": str(folder), "TERM": "xterm", "REPLIES": str(self.replies)}
        ours, theirs = pty.openpty()
        environment["TTY"] = os.ttyname(theirs)  # opening it makes it the new session's own terminal
        shell = ["sh", "-c", 'umask 0; exec "$@" <> "$TTY" 2>&0 > "$REPLIES"', "sh", *arguments]
        self.child = subprocess.Popen(shell, env=environment, stdin=theirs, start_new_session=True)
        self.process = fdpexpect.fdspawn(ours, encoding="utf-8", timeout=300)
        self.process.expect_exact("\x1b[?2004h")  # it asks for pastes to be marked
        self.tty = theirs

    def wait_for_the_prompt(self):
        self.process.expect_exact(">>>")

    def type(self, keys):
        """Returns the last message that the model got."""
        self.process.send(keys)
        self.process.expect("first token in")
        self.wait_for_the_prompt()
        return messages_of(self.replies.read_text().splitlines()[-1])[-1][1]

    def leave(self, keys):
        self.process.send(keys)
        self.process.expect_exact("\x1b[?2004l")
        assert self.child.wait(60) == 0
        assert termios.tcgetattr(self.tty)[3] & termios.ECHO
        os.close(self.tty)
        self.process.close()


def test_on_a_terminal(checkpoint, tmp_path):
    terminal = Terminal(checkpoint("qwen3_5"), tmp_path)
    terminal.process.send("\x1b[200~" + "x" * 5000 + "\x1b[201~\r")  # while it starts
    terminal.process.expect("the prompt has 50")
    terminal.wait_for_the_prompt()
    assert terminal.type("\x1b[200~/exit\r\r\ttwo é\x1b[201~\r") == "/exit\n\n\ttwo é"
    assert terminal.type("/not\r\n\tmarked\r") == "/not\n\tmarked"
    terminal.process.send("half a line")
    terminal.process.expect("line")
    terminal.process.send("\x03")
    terminal.process.expect_exact("\x1b[?2004l")
    terminal.wait_for_the_prompt()
    terminal.process.send("/sett temperature 0.5\r")
    terminal.process.expect("'/sett' is not a command")
    terminal.wait_for_the_prompt()
    assert terminal.type(f"one{ALT_ENTER}more\r") == "one\nmore"
    assert len(messages_of(terminal.replies.read_text().splitlines()[-1])) == 5
    terminal.leave("\x04")

    assert (tmp_path / "headrace" / "history").stat().st_mode & 0o777 == 0o600
    terminal = Terminal(checkpoint("qwen3_5"), tmp_path)
    terminal.wait_for_the_prompt()
    terminal.process.send(UP)
    terminal.process.expect("more")
    assert terminal.type("\r") == "one\nmore"
    terminal.leave("/exit\r")


@pytest.fixture
def talk(llm, capsys, caplog, tmp_path, monkeypatch):
    """Types the lines. Returns the messages of each request, and all that was said beside the replies."""
    monkeypatch.chdir(tmp_path)

    def run(*lines):
        values = flags.new_flags()
        chat.define(values)
        flags.parse(values, SAY_A)
        caplog.clear()
        Session(llm, values, Conversation()).converse(iter([*lines, None]).__next__)
        captured = capsys.readouterr()
        run.replies = [json.loads(line)["outputs"][0]["text"] for line in captured.out.splitlines()]
        return list(map(messages_of, captured.out.splitlines())), captured.err + caplog.text

    return run


def user(text):
    return "user", text


REPLY = "assistant", "AAAAAAAA"


def test_set(talk):
    lines = ["/set max_tokens 2", "a", "/set max_tokens -1", "b", '/set logit_bias={"66": 100}', "c", "/set"]
    _, said = talk(*lines, '/set logit_bias {"9999": 1}', "/set model x", "/set temperatur 1", "/set top_k", "d")
    assert talk.replies == ["AA", "AA", "BB", "BB"]
    assert (said.count("error:"), "max_tokens=2" in said, "did you mean temperature" in said) == (5, True, True)


def test_a_list_is_set_anew_each_time(talk):
    talk("/set stop AA", "/set stop AAAA", "/set stop_token_ids x", "a", "/set stop default", "b")
    assert talk.replies == ["", "AAAAAAAA"]


def test_system_retry_and_clear(talk):
    sent, said = talk(
        "/retry", "a", "/system Be\nbrief.", "/retry", "/clear", "b", "/system default", "/retry", "/exit", "c"
    )
    system = "system", "Be\nbrief."
    assert sent == [[user("a")], [system, user("a")], [system, user("b")], [user("b")]]
    assert "no message to answer again" in said


def test_what_is_a_command(talk):
    texts = "/usr/bin/env is what?", "/* a comment */", " /help", "/exit\nnow"
    sent, said = talk(*texts, "/help", "/nothing", "/clear all", "/save", "/system=x y", "  ")
    assert [messages[-1] for messages in sent] == list(map(user, texts))
    assert said.count("error:") == 4
    assert all(f"\n{name} " in said for name in ("/help", "/set", "/system", "/file", "/retry", "/save", "/load"))


def test_file(talk, tmp_path):
    (tmp_path / "my notes.txt").write_bytes("é {{ x }}\r\n/exit\r\n".encode("utf-16"))
    (tmp_path / "long").write_text("x" * 300)
    (tmp_path / "binary").write_bytes(b"abcd\0")
    sent, said = talk("/file 'my notes.txt'", "/file long", "/file binary", "/file absent", "/file .", "Summarise", "b")
    assert sent[-1] == [user("my notes.txt:\né {{ x }}\n/exit\n\nSummarise"), REPLY, user("b")]
    assert said.count("error:") == 4


def test_save_and_load(talk, tmp_path):
    (tmp_path / "other").write_text("precious")
    _, said = talk(
        "/system é", "a", "/save chat.json", "b", "/save chat.json", "/save other", "/save absent/x", "/load other"
    )
    assert (said.count("error:"), (tmp_path / "other").read_text()) == (3, "precious")
    assert (tmp_path / "chat.json").stat().st_mode & 0o777 == 0o600
    sent, _ = talk("lost", "/load chat.json", "c")
    assert sent[-1] == [("system", "é"), user("a"), REPLY, user("b"), REPLY, user("c")]


def test_a_full_context_drops_the_oldest_turns_and_says_so(talk, tmp_path):
    texts = [f"{index}" * 20 for index in range(6)]
    sent, said = talk("/system S", *texts[:2], "x" * 300, *texts[2:], "/save all")
    assert [messages[-1] for messages in sent] == list(map(user, texts))
    assert {messages[0] for messages in sent} == {("system", "S")}
    assert (len(sent[2]), user(texts[0]) in sent[-1], talk.replies) == (6, False, ["AAAAAAAA"] * 6)
    assert (said.count("no longer sees the oldest"), said.count("error:")) == (1, 1)
    assert len(json.loads((tmp_path / "all").read_text())["messages"]) == 13


def test_a_reply_that_is_stopped_changes_nothing(talk, monkeypatch, tmp_path):
    reply, stops = chat.console.reply, iter([False, True, False, True, False, True, False])

    def stopped_at_times(*args):
        if next(stops):
            raise KeyboardInterrupt
        return reply(*args)

    monkeypatch.setattr(chat.console, "reply", stopped_at_times)
    sent, _ = talk("a", "b", "/retry", "/retry", "c")
    assert sent[1:] == [[user("a"), REPLY, user("b")], [user("a"), REPLY, user("b"), REPLY, user("c")]]
    (tmp_path / "notes").write_text("n")
    assert talk("/file notes", "a", "b")[0] == [[user("notes:\nn\n\nb")]]
