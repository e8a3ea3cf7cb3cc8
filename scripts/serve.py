"""Serves OpenAI's chat and completions API. It listens once every program is compiled."""

import os

from ..engine import startup
from ..engine.extras import require
from ..engine.frontend import Frontend
from ..engine.options import EngineOptions
from ..engine.serve.options import ServeOptions, for_live_traffic
from . import flags

ENGINE_FAILED = 1


def define(values: flags.Values) -> None:
    flags.define_fields(values, ServeOptions)
    flags.define_engine(values)


def run(values: flags.Values) -> int:
    settings = flags.given(values, ServeOptions)
    settings.setdefault("api_key", os.environ.get("HEADRACE_API_KEY"))
    options = ServeOptions(**settings)
    engine = EngineOptions(**flags.engine_options(values))
    require("serve")
    from ..engine.serve.server import Server, bind

    with bind(options) as listener:
        loop = startup.start(Frontend(flags.model_name(values), for_live_traffic(engine))).loop
        loop.compile(loop.runner.programs.shapes())
        server = Server(loop, options)
        server.run([listener])
    return ENGINE_FAILED if server.failed else 0
