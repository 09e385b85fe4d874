"""An object store that throttles or goes away, behind a relay of our own."""

import re
import selectors
import socket
import socketserver
import threading
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pandas as pd
import pytest
from pyarrow import fs
from store_helpers import command, in_parts

import raybp
from raybp.files import remote

pytestmark = pytest.mark.filterwarnings("ignore::raybp.ApproximationWarning")

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
REFUSAL = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(SLOW_DOWN)


class Relay(socketserver.BaseRequestHandler):
    """Passes requests on, except those whose first line the server's `refuses` holds for."""

    def handle(self):
        with socket.create_connection(self.server.store) as store, selectors.DefaultSelector() as ends:
            ends.register(self.request, selectors.EVENT_READ, store)
            ends.register(store, selectors.EVENT_READ, self.request)
            with suppress(OSError):
                while data := (end := ends.select()[0][0]).fileobj.recv(2**16):
                    if (line := re.match(rb"[A-Z]+ /[^?\s]*", data)) and self.server.refuses(
                        line[0].decode()
                    ):
                        self.request.sendall(REFUSAL + SLOW_DOWN * (not data.startswith(b"HEAD")))
                        self.request.shutdown(socket.SHUT_WR)
                        while self.request.recv(2**16):
                            pass
                        return
                    end.data.sendall(data)


class Hasty:
    @staticmethod
    def from_uri(uri):
        """pyarrow would itself try each request for six seconds."""
        place = urlsplit(uri)
        options = dict(parse_qsl(place.query), retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=0))
        return fs.S3FileSystem(**options), place.netloc + place.path


@pytest.fixture
def relay(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(remote, "fs", SimpleNamespace(FileType=fs.FileType, FileSystem=Hasty))
    port = re.search(r":(\d+)&", s3(""))[1]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.store, server.refuses, server.daemon_threads = ("127.0.0.1", int(port)), lambda _: False, True
        server.uri = lambda name: s3(name).replace(f":{port}&", f":{server.server_address[1]}&")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(tmp_path, monkeypatch):
    in_parts(monkeypatch)
    return raybp.generate.to_store("ising", tmp_path / "m.raybp", size=6, spread=0.2, parts=2)


def test_every_kind_of_request_is_tried_again(relay, store, caplog):
    expected, seen = raybp.Engine(store).marginals().to_pandas(), []
    relay.refuses = lambda line: seen.append(line) or seen.count(line) == 1
    raybp.save(store, relay.uri("throttled.raybp"))
    for _ in range(2):
        raybp.Engine(raybp.load(relay.uri("throttled.raybp"))).marginals(output=relay.uri("throttled"))
    pd.testing.assert_frame_equal(raybp.load(relay.uri("throttled")).to_pandas(), expected)
    assert {line.split()[0] for line in seen} >= {"GET", "HEAD", "PUT", "DELETE"}
    assert "Trying again for up to 300 s" in caplog.text


@pytest.mark.parametrize("refused", [r"PUT .*/[1-9]\d*\.parquet", r"PUT .*/part-00001", "PUT .*_result.json"])
def test_a_result_that_is_never_taken_is_kept_here(relay, store, monkeypatch, refused):
    monkeypatch.setenv("RAYBP_STORAGE_WAIT", "0.05")
    relay.refuses = re.compile(refused).match
    with pytest.raises(raybp.StorageError, match=r"refusing requests.*The result is kept on") as failure:
        raybp.Engine(store).marginals(output=relay.uri(f"refused{len(refused)}"), keep_messages=True)
    kept = raybp.load(str(failure.value).rpartition(" in ")[2].removesuffix("."))
    pd.testing.assert_frame_equal(kept.to_pandas(), raybp.Engine(store).marginals().to_pandas())
    assert kept.explain(0).sources


def test_a_network_fault_is_a_failed_run_and_its_file_is_kept(relay, cases, capsys, monkeypatch):
    monkeypatch.setenv("RAYBP_STORAGE_WAIT", "0.05")
    relay.refuses = re.compile("PUT").match
    status, _, notes = command(capsys, "logz", cases / "farm.bif", "-o", relay.uri("refused.csv"))
    assert status == 1 and pd.read_csv(notes.rpartition(" as ")[2].rstrip(".\n")).columns == ["log_z"]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        uri = re.sub(r":\d+&", f":{unheard.getsockname()[1]}&", relay.uri("farm.bif"))
        status, _, notes = command(capsys, "logz", uri)
    assert status == 1 and "cannot be reached" in notes
    assert command(capsys, "logz", relay.uri("none.bif"))[0] == 2
