"""Where images may come from. Every URL here names this test's own server."""

import contextlib
import http.server
import os
import threading
import time

import pytest
from headrace.engine import OptionError, RequestError
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.images import sources
from headrace.engine.images.sources import ImageFiles


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        moves = {"/moved": "/an%20image", "/circle": "/circle", "/file": "file:///image"}
        moves["/away"] = f"http://localhost:{self.server.server_port}/an%20image"  # this server, by a name not listed
        with contextlib.suppress(OSError):
            while self.path == "/drips":
                self.wfile.write(b"H")
                time.sleep(0.02)
            self.send_response(302 if self.path in moves else 404 if self.path == "/none" else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(b"image")
            while self.path in ("/endless", "/slow"):
                self.wfile.write(b"x" * (1 << 16 if self.path == "/endless" else 1))
                time.sleep(0.02 * (self.path == "/slow"))

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_by_default_nothing_is_fetched_or_opened(host, tmp_path):
    (tmp_path / "a").write_bytes(b"image")
    files = ImageFiles(None, ())
    refusals = {f"{host.url}/a": "allowed_media_domains", (tmp_path / "a").as_uri(): "allowed_local_media_path"}
    for url, message in (refusals | {str(tmp_path / "a"): "is not a URL"}).items():
        with pytest.raises(RequestError, match=message):
            files.read(url)
    assert not host.asked
    assert files.read(tmp_path / "a") == b"image"


@pytest.mark.parametrize("payload", ["+/8=", "+/8", "-_8=", "+/\n8=", "%2B%2F8%3D"])
def test_data_urls(payload):
    assert ImageFiles(None, ()).read(f" DATA:image/jpeg;base64,{payload}\n") == b"\xfb\xff"


def test_a_listed_host(host):
    assert [ImageFiles(None, ["127.0.0.1"]).read(host.url + path) for path in ("/an image", "/moved")] == [b"image"] * 2


@pytest.mark.parametrize(
    ("path", "message", "requests"),
    [
        ("/away", "not in allowed_media_domains", 1),
        ("/file", "not in allowed_media_domains", 1),
        ("/circle", "limit of 3 redirects", 4),
        ("/none", "answered 404", 1),
        ("/endless", "over the limit of 1 MiB", 1),
        ("/slow", "took too long", 1),
        ("/drips", "took too long", 1),
    ],
)
def test_the_limits_on_a_listed_host(host, monkeypatch, path, message, requests):
    monkeypatch.setattr(sources, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.5 if "too long" in message else 60)
    with pytest.raises(RequestError, match=message):
        ImageFiles(None, ["127.0.0.1"]).read(host.url + path)
    assert host.asked == [path] * requests


def test_a_listed_folder(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    for path in (folder / "a b", tmp_path / "out", tmp_path / "in2"):
        path.write_bytes(b"image")
    (folder / "link").symlink_to(tmp_path / "out")
    os.mkfifo(folder / "pipe")
    files = ImageFiles(str(folder), ())
    assert files.read((folder / "a b").as_uri()) == b"image"
    for ending in ("/link", "/../out", "/%2E%2E/out", "2", "/../missing"):
        with pytest.raises(RequestError, match="not under allowed_local_media_path"):
            files.read(folder.as_uri() + ending)
    with pytest.raises(RequestError, match="no ordinary file"):
        files.read((folder / "pipe").as_uri())


def test_hosts_are_exact_names():
    assert EngineOptions(allowed_media_domains="A.example, b.example").allowed_media_domains == [
        "a.example",
        "b.example",
    ]
    for name in ("*", "https://a.example", "a.example:80"):
        with pytest.raises(OptionError, match="exact name"):
            EngineOptions(allowed_media_domains=[name])
