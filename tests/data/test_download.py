import hashlib
import http.server
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from fastnn.data import cache
from fastnn.data.download import Download, fetch
from fastnn.data.text import corpus
from fastnn.errors import RunError, UserError
from fastnn.files import atomic
from tests.data.helpers import opened

BODY = b"To be, or not to be. " * 500
SHA256 = hashlib.sha256(BODY).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/absent":
            return self.send_error(404)
        time.sleep(0.5 * (self.path == "/slow"))
        self.send_response(200)
        self.send_header("Content-Length", len(BODY))
        self.end_headers()
        return self.wfile.write({"/cut": BODY[:100], "/wrong": BODY.upper()}.get(self.path, BODY))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        address = f"http://127.0.0.1:{server.server_port}"
        server.file = lambda *paths: Download("play.txt", tuple(address + path for path in paths), SHA256)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_mirrors_are_tried_in_turn_and_the_file_is_cached(server):
    paths = ["/absent", "/cut", "/wrong", "/good"]
    for _ in range(2):
        assert (fetch("plays", [server.file(*paths)]) / "play.txt").read_bytes() == BODY
    assert server.asked == paths


@pytest.mark.parametrize(("path", "reason"), [("/absent", "404"), ("/cut", "100 bytes read"), ("/wrong", "SHA256")])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(server, cache_folder, path, reason):
    with pytest.raises(UserError, match=reason) as raised:
        fetch("plays", [server.file(path)])
    folder = cache_folder / "data/plays"
    assert f"copy these into {folder}" in str(raised.value) and f"{path} as play.txt" in str(raised.value)
    assert [file for file in folder.iterdir() if file.suffix != ".lock"] == []


def test_a_file_put_in_the_cache_by_hand_is_used_and_checked(server, cache_folder):
    (folder := cache_folder / "data/plays").mkdir(parents=True)
    (folder / "play.txt").write_bytes(BODY)
    assert fetch("plays", [server.file("/good")]) == folder and not server.asked
    (folder / "play.txt").write_bytes(BODY[:-1])
    with pytest.raises(UserError, match="is not the published file"):
        fetch("plays", [server.file("/good")])


def test_several_processes_make_one_download(server):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        folders = list(pool.map(fetch, ["plays"] * 2, [[server.file("/slow")]] * 2))
    assert (folders[0] / "play.txt").read_bytes() == BODY and server.asked == ["/slow"]


def test_a_path_takes_the_place_of_a_corpus(server, monkeypatch, tmp_path):
    monkeypatch.setitem(corpus.CORPORA, "tiny_shakespeare", server.file("/good"))
    (tmp_path / "own.txt").write_text("ab" * 200)
    assert opened(type="text", corpus="tiny_shakespeare", path=tmp_path / "own.txt").info.outputs == 2
    assert not server.asked
    assert opened(type="text", corpus="tiny_shakespeare").info.outputs == len(set(BODY))


def test_the_checksum_of_tiny_shakespeare(shakespeare):
    assert hashlib.sha256(shakespeare.read_bytes()).hexdigest() == corpus.CORPORA["tiny_shakespeare"].sha256


def test_a_full_disk_leaves_no_entry(cache_folder):
    def write(partial):
        partial.write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(RunError, match="FASTNN_CACHE"):
        cache.entry("thing", write)
    assert [file for file in (cache_folder / "data").iterdir() if file.suffix != ".lock"] == []


def test_what_a_killed_writer_left_is_removed_and_another_entrys_is_not(cache_folder):
    killed, other = atomic(cache_folder / "data/thing"), atomic(cache_folder / "data/thing-2")
    left, busy = killed.__enter__(), other.__enter__()
    cache.entry("thing", lambda partial: partial.write_text("whole"))
    assert not left.parent.exists() and busy.parent.exists()
