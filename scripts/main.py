"""Runs a subcommand, and turns bad input into one message and a non-zero exit."""

import importlib
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "generate": "Continue a text.",
    "chat": "Answer a message, or hold a conversation.",
    "batch": "Turn a file of prompts into a file of results.",
    "serve": "Serve OpenAI's API over HTTP.",
    "eval": "Run tasks of lm-evaluation-harness.",
    "quantize": "Make an int4 checkpoint, and report what it loses.",
    "convert": "Write a checkpoint in the native format.",
    "bench latency": "Time start-up, prefill and decoding.",
    "bench throughput": "Time many requests at once.",
    "bench kernels": "Time the hot operations alone.",
    "bench targets": "Measure every GPU target in one run.",
    "bench serve": "Time requests that arrive at random, here or at a URL.",
    "bench sweep": "Plot what one setting does under load.",
}
BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 130, 141


def usage() -> str:
    listing = "".join(f"  {name:18}{summary}\n" for name, summary in COMMANDS.items())
    return f"usage: headrace COMMAND [--flag=value ...]\n\n{listing}\n`headrace COMMAND --help` lists its flags."


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name == "bench" and arguments:
        name = arguments.pop(0) if arguments[0] in ("-h", "--help") else f"{name} {arguments.pop(0)}"
    if name in ("-h", "--help", "help", "--version"):
        print(importlib.metadata.version("headrace") if name == "--version" else usage())
        return 0
    if name not in COMMANDS:
        print(f"headrace: error: {name!r} is not a command\n{usage()}" if name else usage(), file=sys.stderr)
        return BAD_INPUT
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        return _run(name, arguments)
    except KeyboardInterrupt:
        print("\nheadrace: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return PIPE_CLOSED
    except OSError as error:
        _abandon_stdout()
        where = f"{error.filename}: " if error.filename else ""
        print(f"headrace: error: {where}{error.strerror or error}", file=sys.stderr)
        return BAD_INPUT


def _run(name: str, arguments: Sequence[str]) -> int:
    from ..engine import HeadraceError  # importing JAX takes a second, which `headrace --help` is spared
    from ..engine.progress import show_logs
    from . import flags

    command = importlib.import_module(f".{name.replace(' ', '.')}", __package__)
    values = flags.new_flags()
    command.define(values)
    try:
        flags.parse(values, arguments)
        if values.help:
            print(f"headrace {name}: {command.__doc__}\n\n{flags.describe(values)}")
            return 0
        if name.startswith("bench"):
            flags.check_writable(values.output)
        show_logs()
        logging.getLogger("headrace").setLevel(logging.WARNING if values.quiet else logging.INFO)
        return command.run(values)
    except HeadraceError as error:
        print(f"headrace: error: {error}", file=sys.stderr)
        return BAD_INPUT


def _abandon_stdout() -> None:
    """Python flushes stdout again at exit, which would report the same failure as a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
