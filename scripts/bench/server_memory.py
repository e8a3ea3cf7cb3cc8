"""How a server's memory grows under short prompts that share nothing."""

import json
import os
import random
import subprocess
import threading
import urllib.request
from collections.abc import Sequence

import psutil

from ...engine import OptionError
from ...engine.common.progress import Progress
from .report import Figure

_DIGITS = 40  # in a prompt: enough for a block or two that the server keeps
_REPLY = 4  # tokens


def measure(command: Sequence[str], prompts: int) -> list[Figure]:
    with subprocess.Popen([*command, "--port=0"], stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            url = _address(server)
            digits = random.Random(0)
            resident = []
            with Progress("Serving", prompts, "request") as progress:
                for _ in range(prompts):
                    _complete(url, "".join(digits.choices("0123456789", k=_DIGITS)))
                    resident.append(psutil.Process(server.pid).memory_info().rss / 1e9)
                    progress.update(1)
        finally:
            server.kill()
    return [
        Figure("server's memory, first reply", resident[0], "GB"),
        Figure(f"server's most in {prompts:,} replies", max(resident), "GB"),
    ]


def _address(server: subprocess.Popen[str]) -> str:
    assert server.stderr is not None
    line = ""
    for line in server.stderr:
        if "Serving" in line:
            threading.Thread(target=server.stderr.read, daemon=True).start()  # a full pipe would stop it
            return line.split()[-1]
    raise OptionError(f"the server did not start: {line.strip()}")


def _complete(url: str, prompt: str) -> None:
    body = json.dumps({"prompt": prompt, "max_tokens": _REPLY}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('HEADRACE_API_KEY')}"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(f"{url}/completions", body, headers)) as response:
        response.read()
