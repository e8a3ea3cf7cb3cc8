"""Runs a subcommand, and turns bad input into one message and a non-zero exit."""

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from . import ctrl_c, stopwatch

COMMANDS = {
    "generate": "Continue a text.",
    "chat": "Answer a message, or hold a conversation.",
    "batch": "Turn a file of prompts into a file of results.",
    "embed": "Turn a file of texts into a file of embeddings.",
    "serve": "Serve OpenAI's API over HTTP.",
    "eval": "Run tasks of lm-evaluation-harness.",
    "quantize": "Make an int4 checkpoint, and report what it loses.",
    "convert": "Write a checkpoint in the native format, or as safetensors.",
    "cache": "List or clear what is kept for a quick start.",
    "bench start": "Time a chat's first token, and measure its memory.",
    "bench latency": "Time prefill and decoding.",
    "bench throughput": "Time many requests at once.",
    "bench speculation": "Time real text with drafts and without.",
    "bench structured": "Time JSON extractions with a schema and without.",
    "bench images": "Time replies about images.",
    "bench scaling": "Simulate a CPU with more cores.",
    "bench lora": "Time decoding with adapters and without.",
    "bench kernels": "Time the hot operations alone.",
    "bench card": "Check, tune and measure a GPU.",
    "bench serve": "Time requests that arrive at random, here or at a URL.",
    "bench sweep": "Plot what one setting does under load.",
}
BAD_INPUT = 2
PIPE_CLOSED = 141


def usage() -> str:
    listing = "".join(f"  {name:19}{summary}\n" for name, summary in COMMANDS.items())
    return (
        f"usage: headrace COMMAND [MODEL] [--flag=value ...]\n\n{listing}\n`headrace COMMAND --help` lists its flags."
    )


def main(argv: Sequence[str] | None = None) -> int:
    stopwatch.restart()
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name == "bench" and arguments:
        name = arguments.pop(0) if arguments[0] in ("-h", "--help") else f"{name} {arguments.pop(0)}"
    if name in ("-h", "--help", "help", "--version"):
        print(_version() if name == "--version" else usage())
        return 0
    if name not in COMMANDS:
        print(f"headrace: error: {name!r} is not a command\n{usage()}" if name else usage(), file=sys.stderr)
        return BAD_INPUT
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        with ctrl_c.never_lost():
            return _run(name, arguments)
    except KeyboardInterrupt:
        print(ctrl_c.MESSAGE, file=sys.stderr)
        return ctrl_c.INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return PIPE_CLOSED
    except OSError as error:
        _abandon_stdout()
        where = f"{error.filename}: " if error.filename else ""
        print(f"headrace: error: {where}{error.strerror or error}", file=sys.stderr)
        return BAD_INPUT


def _version() -> str:
    from importlib.metadata import version

    return version("headrace")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f".{name.replace(' ', '.')}", __package__)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """What the first imports make lasts for good, and looking through it for garbage would only take time."""
    if "jax" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(name: str, arguments: Sequence[str]) -> int:
    # Importing JAX takes a second, which `headrace --help` is spared.
    with ctrl_c.never_lost(at_once=True), _collector_paused():
        from ..engine import HeadraceError

        _module(name)
    try:
        return run_command(name, arguments)
    except HeadraceError as error:
        print(f"headrace: error: {error}", file=sys.stderr)
        return BAD_INPUT


def run_command(name: str, arguments: Sequence[str]) -> int:
    import logging

    from ..engine.common.progress import show_logs
    from . import flags

    command = _module(name)
    values = flags.new_flags()
    command.define(values)
    flags.parse(values, arguments, vllm=getattr(command, "TAKES_VLLM_FLAGS", False))
    if values.help:
        print(f"headrace {name}: {command.__doc__}\n\n{flags.describe(values)}")
        return 0
    if name.startswith("bench") and name != "bench card":  # whose output is a folder
        flags.check_writable(values.output)
    show_logs()
    logging.getLogger("headrace").setLevel(logging.WARNING if values.quiet else logging.INFO)
    return command.run(values)


def _abandon_stdout() -> None:
    """Python flushes stdout again at exit, which would report the same failure as a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
