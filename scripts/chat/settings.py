"""What `/set` changes: the flags for sampling and for the chat template."""

from ...engine import LLM, OptionError, SamplingParams
from ...engine.common.checked import unknown
from ...engine.common.request_options import SAMPLING_SETTINGS, ChatOptions
from ...engine.llm import engine_of
from .. import console, flags

_TEMPLATE = [name for name in ChatOptions.model_fields if name != "system"]
NAMES = (*SAMPLING_SETTINGS, "response_format", *_TEMPLATE)


class ChatSettings:
    """Those that neither a flag nor `/set` gives are the checkpoint's."""

    def __init__(self, llm: LLM, values: flags.Values) -> None:
        self._llm = llm
        self._values = values

    def sampling(self) -> SamplingParams:
        return console.sampling_params(self._llm, self._values)

    def template(self) -> dict[str, object]:
        return ChatOptions(**flags.given(self._values, ChatOptions)).model_dump(exclude={"system"})

    def current(self) -> dict[str, object]:
        shown = {"temperature": self.sampling().temperature} | self._llm.get_default_sampling_params().settings()
        return shown | {name: self._values[name].value for name in NAMES if self._values[name].value is not None}

    def change(self, name: str, text: str) -> None:
        """`text` is read as the flag's value would be, and `default` unsets it. One that is refused changes nothing."""
        if name not in NAMES:
            raise OptionError(f"{unknown([name], dict.fromkeys(NAMES))[0]}. /set changes only how replies are made")
        flag = self._values[name]
        before = flag.value
        flag.unparse()
        try:
            if text != "default":
                flags.parse(self._values, [f"--{name}={text}"])
            self.template()
            engine_of(self._llm).preparer.prepare([0], self.sampling())  # some limits are the model's
        except BaseException:
            flag.value = before
            raise
