"""HTTP/1.1 itself, byte by byte. What the server adds to uvicorn, and what the manual promises of the two."""

import json
import socket
import time

import h11
import pytest

from tests.codemode.service.serving import NAP, TOKEN, eventually, head

AUTH = f"Authorization: Bearer {TOKEN}"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
BODY = b'{"script": "6 * 7"}'
SIZED = f"Content-Length: {len(BODY)}"
CHUNKED = "Transfer-Encoding: chunked"
CHUNKS = b"4;note=1\r\n%b\r\n%x\r\n%b\r\n0\r\n" % (BODY[:4], len(BODY) - 4, BODY[4:])


def request(*headers, line="POST /v1/run HTTP/1.1", body=b"", usual=("Host: x", AUTH)):
    return "\r\n".join([line, *usual, *headers, "", ""]).encode() + body


def run_request(script, **fields):
    body = json.dumps({"script": script, **fields}).encode()
    return head(len(body)) + body


class Wire:
    def __init__(self, connection):
        self.connection, self.send, self._rest = connection, connection.sendall, b""

    def reply(self, method="POST"):
        """The next reply's status, headers and body."""
        reader, body = h11.Connection(h11.CLIENT), b""
        reader.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        if self._rest:
            reader.receive_data(self._rest)
        while not isinstance(event := reader.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                reader.receive_data(self.connection.recv(65536))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                response = event
                if response.status_code == 100:
                    break
        self._rest = reader.trailing_data[0]
        return response.status_code, dict(response.headers), body

    def value(self):
        return json.loads(self.reply()[2])["value"]

    def is_closed(self):
        return not self._rest and self.connection.recv(1) == b""


@pytest.fixture
def wire(server):
    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Wire(connection)


UPGRADE = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
GOOD = {
    "sized": request(SIZED, body=BODY),
    "chunked": request(CHUNKED, body=CHUNKS + b"\r\n"),
    "a trailer": request(CHUNKED, body=CHUNKS + b"Accept: application/x-ndjson\r\n\r\n"),
    "an offer of HTTP/2": request(*UPGRADE, SIZED, body=BODY),
    "an offer of HTTP/2, chunked": request(*UPGRADE, CHUNKED, body=CHUNKS + b"\r\n"),
}
BAD = {
    "not HTTP": b"\x16\x03\x01\x02\x00\x01",
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "another version": request(SIZED, line="POST /v1/run HTTP/2.0", body=BODY),
    "a tunnel": request(line="CONNECT x:1 HTTP/1.1"),
    "no host": request(SIZED, body=BODY, usual=[AUTH]),
    "two hosts": request("Host: y", SIZED, body=BODY),
    "length, then chunks": request(SIZED, CHUNKED, body=CHUNKS + b"\r\n"),
    "chunks, then length": request(CHUNKED, SIZED, body=CHUNKS + b"\r\n"),
    "both, with an offer of HTTP/2": request(*UPGRADE, CHUNKED, SIZED, body=CHUNKS + b"\r\n"),
    "two lengths": request(SIZED, "Content-Length: 0", body=BODY),
    "a signed length": request(SIZED.replace(" ", " +"), body=BODY),
    "an endless length": request("Content-Length: " + "9" * 30, body=BODY),
    "another coding": request("Transfer-Encoding: gzip, chunked", body=CHUNKS + b"\r\n"),
    "chunked twice": request(CHUNKED, CHUNKED, body=CHUNKS + b"\r\n"),
    "chunks on HTTP/1.0": request(CHUNKED, line="POST /v1/run HTTP/1.0", body=CHUNKS + b"\r\n"),
    "a space before the colon": request(SIZED.replace(":", " :"), body=BODY),
    "a bare carriage return": request(f"X: a\r{SIZED}", body=BODY),
    "a null": request("X: a\0", SIZED, body=BODY),
    "a bad chunk size": request(CHUNKED, body=b"0x" + CHUNKS + b"\r\n"),
    "a chunk that overruns": request(CHUNKED, body=b"2\r\n%b\r\n0\r\n\r\n" % BODY),
    "a bare line feed in a chunk's head": request(CHUNKED, body=CHUNKS.replace(b"\r", b"", 1) + b"\r\n"),
}


@pytest.mark.parametrize("name", GOOD)
def test_a_request_reads_the_same_whole_or_a_byte_at_a_time(wire, name):
    wire.send(GOOD[name] * 2)
    assert wire.value() == wire.value() == 42
    for byte in GOOD[name]:
        wire.send(bytes([byte]))
        time.sleep(0.0002)
    assert wire.value() == 42


@pytest.mark.parametrize("name", BAD)
def test_malformed_or_ambiguous_framing_is_refused_and_nothing_after_it_is_read(wire, name):
    wire.send(GOOD["sized"] + BAD[name] + HEALTH)
    assert wire.value() == 42
    assert wire.reply()[0] == 400 and wire.is_closed()


def test_a_token_in_a_trailer_is_no_token(wire):
    wire.send(request(CHUNKED, body=CHUNKS + f"{AUTH}\r\n\r\n".encode(), usual=["Host: x"]))
    assert wire.reply()[0] == 401


def test_the_body_of_a_refused_request_is_never_taken_for_a_request(wire):
    wire.send(head(len(HEALTH), token="wrong"))
    status, headers, _ = wire.reply()
    wire.send(HEALTH)
    assert (status, headers[b"connection"]) == (401, b"close") and wire.is_closed()


def test_a_body_that_is_cut_short_does_not_run(server, wire):
    before = server.metric("codemode_run_seconds_count")
    wire.send(head(len(BODY) + 1) + BODY)
    wire.connection.shutdown(socket.SHUT_WR)
    assert wire.is_closed() and server.run("1").json()["ok"]
    assert server.metric("codemode_run_seconds_count") == before + 1


def test_pipelined_requests_are_answered_in_order(wire):
    slow = run_request("import time; time.sleep(0.2); 'slow'")
    wire.send(slow + run_request("'lines'", stream=True) + HEALTH * 2500 + run_request("'last'"))
    assert wire.value() == "slow"
    assert json.loads(wire.reply()[2])["result"]["value"] == "lines"
    assert {wire.reply()[2] for _ in range(2500)} == {b'{"status":"ok"}'}
    assert wire.value() == "last"


@pytest.mark.parametrize("padding", [0, 1_000_000])
def test_hanging_up_cancels_a_run_and_drops_those_behind_it(server, wire, padding):
    before = [server.metric("codemode_runs_total", status=status) for status in ("cancelled", "ok")]
    wire.send(run_request(NAP, inputs={"padding": "x" * padding}) + GOOD["sized"])
    eventually(lambda: server.metric("codemode_active_runs") == 1)
    wire.connection.shutdown(socket.SHUT_WR)
    assert wire.is_closed()
    eventually(lambda: server.metric("codemode_active_runs") == 0)  # The connection may close first.
    after = [server.metric("codemode_runs_total", status=status) for status in ("cancelled", "ok")]
    assert after == [before[0] + 1, before[1]]


def test_a_client_that_waits_to_continue_is_told_to_only_if_its_body_is_wanted(wire):
    wire.send(request(SIZED, "Expect: 100-Continue"))
    assert wire.reply()[0] == 100
    wire.send(BODY)
    assert wire.value() == 42
    wire.send(request("Content-Length: 99999999", "Expect: 100-continue"))
    assert wire.reply()[0] == 413 and wire.is_closed()


@pytest.mark.parametrize(("path", "status"), [("/openapi.json", 200), ("/v1/run", 405)])
def test_head_gets_the_headers_and_no_body(wire, path, status):
    wire.send(request(line=f"HEAD {path} HTTP/1.1") + request(line=f"GET {path} HTTP/1.1"))
    (first, headers, _), (second, _, body) = wire.reply("HEAD"), wire.reply("GET")
    assert first == second == status and int(headers[b"content-length"]) == len(body) > 0


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        pytest.param(request("X: " + "a" * 60_000, SIZED, body=BODY), 200, id="long"),
        pytest.param(request("X: " + "a" * 75_000, SIZED, body=BODY), 431, id="too long"),
        pytest.param(request(*["X: a"] * 97, SIZED, body=BODY), 200, id="many"),
        pytest.param(request(*["X: a"] * 98, SIZED, body=BODY), 431, id="too many"),
        pytest.param(b"GET /" + b"a" * 1_000_000, 431, id="endless URL"),
        pytest.param(request(f"Content-Length: {10**6}", body=BODY.ljust(10**6)), 200, id="a long body"),
        pytest.param(request(CHUNKED, body=CHUNKS + b"X: a\r\n" * 11_000), 400, id="long trailers"),
    ],
)
def test_a_head_is_bounded(wire, sent, status):
    wire.send(sent)
    assert wire.reply()[0] == status


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_connection_ends_after_the_reply_if_the_client_says_so_or_is_old(wire, version):
    wish = "Connection: close" if version == "1.1" else "Connection: keep-alive"
    line = f"POST /v1/run HTTP/{version}"
    wire.send(request(SIZED, wish, "Accept: application/x-ndjson", line=line, body=BODY) + HEALTH)
    _, headers, body = wire.reply()
    assert (b"transfer-encoding" in headers) is (version == "1.1")
    assert json.loads(body)["result"]["value"] == 42 and wire.is_closed()


@pytest.mark.parametrize(("start", "drip"), [(b"GET /", b"a"), (head(1000), b" ")], ids=["head", "body"])
def test_dripping_bytes_does_not_put_off_the_read_timeout(small, start, drip):
    with small.connect() as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(400):
            connection.sendall(drip)
            time.sleep(0.05)


def test_the_read_timeout_starts_afresh_for_each_request_and_spares_a_long_run(small):
    with small.connect() as connection:
        wire = Wire(connection)
        wire.send(run_request("import time; time.sleep(1.5); 1"))
        assert wire.value() == 1
        wire.send(GOOD["sized"])
        assert wire.value() == 42 and wire.is_closed()
