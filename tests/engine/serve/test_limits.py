"""What one client can cost the server, and who may be a client."""

import contextlib
import http.client
import json
import socket
import sys
import tracemalloc

import psutil
import pytest
from headrace.engine import OptionError
from headrace.engine.core.preparer import Preparer
from headrace.engine.serve import bodies, connections, server
from headrace.engine.serve.options import ServeOptions
from headrace.scripts.main import main
from serving import Served, wait_until

PATH = "/v1/completions"
BODY = {"prompt": "a", "max_tokens": 1}


@pytest.fixture
def serve(llm):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Served(llm, **options)))


@pytest.mark.parametrize(
    ("field", "make", "message"),
    [
        ("allowed_token_ids", lambda: ["ab"] * 10**6, "limit of 524,288"),
        ("allowed_token_ids", lambda: [-1] * 10**6, "allowed_token_ids.0"),
        ("stop_token_ids", lambda: [None] * 10**6, "stop_token_ids"),
        ("logit_bias", lambda: {f"key number {i}": None for i in range(200_000)}, "logit_bias"),
        ("structured_outputs", lambda: {"choice": [True] * 10**6}, "choice"),
        ("user", lambda: [{}] * 10**6, "limit of 524,288"),
        ("prompt", lambda: ["some text"] * 400_000, "400,000 prompts"),
    ],
)
def test_a_refusal_takes_a_small_multiple_of_the_body(serve, field, make, message):
    served = serve()
    data = json.dumps(BODY | {field: make()}).encode()
    served.get(PATH, BODY)
    tracemalloc.start()
    try:
        status, text, _ = served.get(PATH, data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (status, message in text) == (400, True)
    assert peak < 16 * len(data)


def test_a_text_far_too_long_is_not_tokenised_whole(llm, monkeypatch):
    tokenizer = llm._opened.tokenizer
    encode, sizes = tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda text, *rest: sizes.append(len(text)) or encode(text, *rest))
    with pytest.raises(ValueError, match="maximum context length"):
        Preparer(llm._opened, 262_144).prepare("ab " * 2_000_000, None)
    assert sum(sizes) < 400_000


def connect(served, data):
    client = socket.create_connection(("127.0.0.1", served.port), timeout=30)
    client.sendall(data)
    return client


def test_bodies_in_flight_share_a_budget(serve, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_BUDGET_BYTES", 1 << 20)
    served = serve()
    held = served.server._service.bodies
    large = BODY | {"user": "x" * 200_000}
    head = f"POST {PATH} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer key\r\nContent-Length: 2000000\r\n\r\n"
    with connect(served, head.encode() + bytes(1_000_000)):
        wait_until(lambda: held.held == 1_000_000)
        status, _, headers = served.get(PATH, large)
        assert (status, headers["Retry-After"], served.get(PATH, BODY)[0]) == (429, "1", 200)
    wait_until(lambda: held.held == 0)
    assert served.get(PATH, large)[0] == 200


def test_connections_that_make_no_progress_are_closed(serve, monkeypatch):
    for name in ("HEADER_SECONDS", "STALL_SECONDS"):
        monkeypatch.setattr(connections, name, 0.5)
    served = serve()
    half = b"GET /health HTTP/1.1\r\nHost: a\r\n"
    refused = f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nab".encode()
    clients = [connect(served, data) for data in (b"", half, half + b"\r\n" + half, refused)]
    for client in clients:
        with client, contextlib.suppress(ConnectionResetError):
            while client.recv(4096):
                pass
    wait_until(lambda: not served.server.server_state.connections)


def test_other_sites_pages_cannot_drive_a_server_with_no_key(serve):
    served = serve(api_key=None, allowed_origins=["https://App.example:443/"])
    status = lambda origin: served.get(PATH, BODY, Origin=origin, **{"Content-Type": "text/plain"})[0]  # noqa: E731
    strangers = "http://site.example", "null", "http://localhost.site.example", "http://app.example", "http://["
    friends = "https://app.example", "http://localhost:3000", "http://127.0.0.1:1", "http://[::1]", "app://obsidian.md"
    assert ({*map(status, strangers)}, {*map(status, friends)}, served.get(PATH, BODY)[0]) == ({403}, {200}, 200)
    assert served.get(PATH, BODY, Origin=friends[0])[2]["Access-Control-Allow-Origin"] == friends[0]
    with pytest.raises(OptionError, match="a scheme and a host"):
        ServeOptions(allowed_origins=["app.example"])


def test_with_a_key_the_key_decides_and_a_preflight_needs_none(serve):
    served = serve(allowed_origins=['["https://app.example"]'])
    status, _, headers = served.get(PATH, BODY, Origin="http://site.example")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, None)
    asking = "Origin: https://app.example\r\nAccess-Control-Request-Method: POST"
    asking += "\r\nAccess-Control-Request-Headers: authorization"
    with connect(served, f"OPTIONS {PATH} HTTP/1.1\r\nHost: a\r\n{asking}\r\n\r\n".encode()) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("sharing", "shared"),
    [({}, "same"), ({"share_prefixes": "user"}, "same address"), ({"share_prefixes": "all"}, None)],
)
def test_prefixes_are_shared_within_one_caller(serve, llm, sharing, shared):
    served = serve(api_key=None, **sharing)
    llm.reset_prefix_cache()

    def is_cached(key="a", source="127.0.0.1", **fields):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", served.port, source_address=(source, 0))
        ) as client:
            body = json.dumps(BODY | {"prompt": "PIN 1234 " * 9, "user": "ann"} | fields)
            client.request("POST", PATH, body, {"Authorization": f"Bearer {key}"})
            return json.load(client.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    is_cached(), is_cached()  # the second leaves a snapshot
    others = {"same": {}, "key": {"key": "b"}, "address": {"source": "127.0.0.2"}, "user": {"user": "bob"}}
    others["safety_identifier"] = {"safety_identifier": "x"}
    assert [name for name, fields in others.items() if is_cached(**fields)] == (shared.split() if shared else [*others])


def test_a_public_address_needs_a_key(monkeypatch):
    with pytest.raises(OptionError, match="set api_key, or else allow_unauthenticated"):
        server.bind(ServeOptions(host="0.0.0.0", port=0))
    server.bind(ServeOptions(host="0.0.0.0", port=0, allow_unauthenticated=True)).close()  # it never listens
    monkeypatch.delenv("HEADRACE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "ported")
    monkeypatch.setattr(connections, "raise_file_limit", lambda: None)
    monkeypatch.setattr(server, "bind", lambda options: sys.exit(options.api_key))
    with pytest.raises(SystemExit, match="ported"):
        main(["serve", "--host=0.0.0.0"])


def test_connections_leave_files_for_the_engine(serve, monkeypatch):
    room = psutil.Process().num_fds() + connections.SPARE_FILES + 20
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (room, room))
    served = serve()
    with contextlib.ExitStack() as stack:
        clients = [http.client.HTTPConnection("127.0.0.1", served.port, timeout=60) for _ in range(60)]
        for client in clients:
            stack.enter_context(contextlib.closing(client)).connect()
        wait_until(lambda: len(served.server.server_state.connections) == served.server._door._most <= 20)
        statuses = []
        for client in clients:
            client.request("POST", PATH, json.dumps(BODY), {"Authorization": "Bearer key", "Connection": "close"})
            statuses.append(client.getresponse().status)
    assert (set(statuses), statuses[0], statuses[-1]) == ({200, 429}, 429, 200)
