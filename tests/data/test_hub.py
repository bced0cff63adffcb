"""Hugging Face's own client, against a stand-in for the Hub."""

import functools
import hashlib
import http.server
import json
import threading

import pytest

from fastnn.data import hub
from fastnn.errors import UserError

library = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")
COMMIT, FILES = "a" * 40, ["config.json", "model.safetensors"]


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, body = 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(self.path.encode()).hexdigest()}, {}
        if "/tree/" in self.path:
            body = [{"type": "file", "path": name, "size": 2, "oid": name} for name in FILES]
        elif self.path.startswith("/api/"):
            body = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        elif "gated" in self.path:
            status, headers = 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."}
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def asked(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setattr(library, "snapshot_download", functools.partial(library.snapshot_download, **local))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.asked
        server.shutdown()


@pytest.mark.skipif(not hasattr(library, "get_cached_repo_tree"), reason="an older client asks the Hub each time")
def test_the_hub_is_asked_only_for_what_the_cache_lacks(asked):
    folder = hub.resolve("hf:a/b@v1", ["*.json"])
    assert [path.name for path in folder.iterdir()] == ["config.json"] and "/revision/v1" in asked[0]
    asked.clear()
    assert hub.resolve("hf:a/b@v1", ["*.json", "absent.txt"]) == folder and not asked
    (folder / "config.json").unlink()
    assert sorted(path.name for path in hub.resolve("hf:a/b@v1", ["*"]).iterdir()) == FILES


def test_a_gated_model_says_how_to_log_in(asked):
    with pytest.raises(UserError, match=r"(?s)cannot fetch hf:a/gated.*Access is restricted.*hf auth login"):
        hub.resolve("hf:a/gated", ["*.json"])
