"""Answers --prompt and stdin through the model's chat template. With neither, on a terminal, holds a conversation."""

from absl import flags as absl_flags

from ...engine.common.request_options import ChatOptions
from .. import console, flags
from ..reading import image_url
from .conversation import Conversation
from .session import Session


def define(values: flags.Values) -> None:
    flags.define_fields(values, ChatOptions)
    console.define(values)
    absl_flags.DEFINE_multi_string(
        "image", None, "An image's file, for the first message. Repeat the flag for more.", flag_values=values
    )
    text = "Keep what is typed, for the arrow keys in later runs. Default: True."
    absl_flags.DEFINE_bool("history", True, text, flag_values=values)


def run(values: flags.Values) -> int:
    ChatOptions(**flags.given(values, ChatOptions))
    conversation = Conversation(values.system)
    images = [image_url(name) for name in values.image or ()]
    if console.interactive(values):
        from .terminal import Terminal, input_held  # a script is spared the import of prompt_toolkit

        with input_held():
            session = Session(console.start(values), values, conversation, images)
            session.converse(Terminal(list(session.commands), values.history).ask)
        return 0
    with console.prompt_of(values) as text:
        Session(console.start(values), values, conversation, images).send(text)
    return 0
