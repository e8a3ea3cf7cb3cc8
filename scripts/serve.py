"""Serves OpenAI's API. It listens once no request can have to wait for a program."""

import os

from ..engine import LLM, OptionError
from ..engine.common.engine_options import EngineOptions
from ..engine.common.extras import require
from ..engine.llm import engine_of
from ..engine.serve.options import ServeOptions, for_live_traffic
from . import flags

ENGINE_FAILED = 1
TAKES_VLLM_FLAGS = True


def define(values: flags.Values) -> None:
    flags.define_fields(values, ServeOptions)
    flags.define_engine(values, adapters=True)


def run(values: flags.Values) -> int:
    settings = flags.given(values, ServeOptions)
    settings.setdefault("api_key", os.environ.get("HEADRACE_API_KEY", os.environ.get("VLLM_API_KEY") or None))
    options = ServeOptions(**settings)
    engine_options = EngineOptions(**flags.engine_options(values))
    model = flags.model_name(values)
    if (name := options.served_model_name or model) in (engine_options.lora_modules or ()):
        raise OptionError(f"{name} names both the model and an adapter; rename one")
    require("serve")
    from ..engine.serve.connections import raise_file_limit
    from ..engine.serve.server import Server, bind

    raise_file_limit()
    with bind(options) as listener:
        llm = LLM(model, **for_live_traffic(engine_options).settings())
        engine_of(llm).opened.warn_of_plain_sampling(llm.get_default_sampling_params())
        engine_of(llm).compile_essentials()
        server = Server(llm, options)
        server.run([listener])
    return ENGINE_FAILED if server.failed else 0
