"""Continues the text of stdin and --prompt, with no chat template."""

import sys

from . import console, flags

define = console.define


def run(values: flags.Values) -> int:
    if console.interactive(values):
        print("Type the text to continue, then Ctrl-D on a line of its own.", file=sys.stderr)
    with console.prompt_of(values) as prompt:
        llm = console.start(values)
        console.reply(llm, prompt, console.sampling_params(llm, values), values)
    return 0
