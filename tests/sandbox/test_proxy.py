"""The proxy, between clients and servers on loopback. Its resolver is the test's own."""

import http.server
import os
import socket
import subprocess
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from sandbox.network.addresses import parse_address
from sandbox.network.hosts import AllowList
from sandbox.network.proxy import Proxy

LOOPBACK = parse_address("127.0.0.1")


class Echo(http.server.BaseHTTPRequestHandler):
    """Answers with the request, and would keep the connection open."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.paths.append(self.path)
        body = f"{self.requestline}\n{self.headers}".encode()
        body += self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    do_POST = do_GET


def listener():
    return socket.create_server(("127.0.0.1", 0))


@pytest.fixture
def net():
    """A proxy, a server that it lists and one that it does not."""
    with ExitStack() as stack:
        servers = [stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)) for _ in "ab"]
        for server in servers:
            server.paths = []
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            stack.callback(server.shutdown)
        listed, unlisted = (server.server_port for server in servers)
        asked = []

        def resolve(name):
            asked.append(name)
            if name == "gone.site.test":
                raise socket.gaierror("no such name")
            return [LOOPBACK]

        proxy = stack.enter_context(Proxy(AllowList.parse(["*.site.test", f"127.0.0.1:{listed}"]), resolve))
        proxy.serve(front := listener())
        yield SimpleNamespace(
            proxy=proxy, address=front.getsockname(), listed=listed, unlisted=unlisted, asked=asked
        )
        assert servers[1].paths == []


def exchange(address, request):
    with socket.create_connection(address, timeout=20) as client:
        client.sendall(request.encode("latin-1"))
        client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read().decode("latin-1")


def test_a_tunnel_carries_what_was_sent_early_and_outlives_a_half_close(net):
    answer = exchange(
        net.address, f"CONNECT a.site.test:{net.listed} HTTP/1.1\r\n\r\nGET /inner HTTP/1.1\r\n\r\n"
    )
    assert answer.startswith("HTTP/1.1 200 Connection established\r\n\r\nHTTP/1.1 200 OK")
    assert "GET /inner" in answer
    assert (net.asked, net.proxy.take_refused()) == (["a.site.test"], [])


def test_a_plain_request_goes_to_the_host_in_its_url(net):
    fields = "Host: other.test\r\nProxy-Authorization: x\r\nExpect: 100-continue\r\nContent-Length: 4"
    answer = exchange(net.address, f"POST http://a.site.test:{net.listed}?q HTTP/1.1\r\n{fields}\r\n\r\nbody")
    interim, head, echoed = answer.split("\r\n\r\n")
    assert (interim, head.splitlines()[-1]) == ("HTTP/1.1 100 Continue", "Connection: close")
    assert echoed.startswith(f"POST /?q HTTP/1.1\nHost: a.site.test:{net.listed}\nExpect")
    assert echoed.endswith("body")


def test_a_second_request_cannot_reach_another_server(net):
    requests = "".join(
        f"GET http://127.0.0.1:{port}/ HTTP/1.1\r\n\r\n" for port in (net.listed, net.unlisted)
    )
    assert exchange(net.address, requests).count("200 OK") == 1


@pytest.mark.parametrize("form", ["CONNECT {} HTTP/1.1", "GET http://{}/ HTTP/1.1\r\nHost: a.site.test"])
def test_refusals_say_why_and_are_recorded(net, form):
    targets = [f"other.test:{net.listed}", f"127.0.0.1:{net.unlisted}", f"a.site.test:{net.unlisted}"]
    for target in targets * 2:
        answer = exchange(net.address, form.format(target) + "\r\n\r\n")
        assert answer.startswith("HTTP/1.1 403 ")
        assert target in answer
    assert exchange(net.address, form.format("gone.site.test:80") + "\r\n\r\n").startswith("HTTP/1.1 502 ")
    assert "other.test" not in net.asked
    assert (net.proxy.take_refused(), net.proxy.take_refused()) == (targets, [])


def test_malformed_requests_are_never_looked_up(net):
    hosts = [
        "a\0.site.test",
        "a\r.site.test",
        "[::1%.site.test]",
        "a.site.test@b",
        "127.1",
        "::1",
        "*.site.test",
    ]
    lines = [f"CONNECT {host}:{net.listed} HTTP/1.1" for host in hosts]
    lines += [
        "CONNECT a.site.test HTTP/1.1",
        "GET / HTTP/1.1",
        "GET ftp://a.site.test/ HTTP/1.1",
        "\x05\x01\x00",
    ]
    lines += [
        f"GET http://a.site.test/ HTTP/1.1\r\n{field}"
        for field in ("A: b\rHost: c", " b", "A: " + "b" * 70_000)
    ]
    for line in lines:
        assert exchange(net.address, f"{line}\r\n\r\n").startswith("HTTP/1.1 400 "), line[:50]
    assert net.asked == []


def test_a_listed_port_of_loopback_is_relayed(net):
    net.proxy.relay(front := listener(), LOOPBACK, net.listed)
    assert "GET /direct" in exchange(front.getsockname(), "GET /direct HTTP/1.1\r\n\r\n")
    with listener() as other, pytest.raises(ValueError, match="not a listed port"):
        net.proxy.relay(other, LOOPBACK, net.unlisted)


def test_connections_past_the_cap_wait_their_turn(net, monkeypatch):
    monkeypatch.setattr("sandbox.network.proxy._MAX_CONNECTIONS", 1)
    with socket.create_connection(net.address) as idle, socket.create_connection(net.address, 0.2) as waiting:
        waiting.sendall(b"CONNECT other.test:1 HTTP/1.1\r\n\r\n")
        with pytest.raises(TimeoutError):
            waiting.recv(12)
        idle.close()
        waiting.settimeout(20)
        assert waiting.recv(12) == b"HTTP/1.1 403"


def test_closing_ends_its_tunnels_and_listeners(net):
    with socket.create_connection(net.address, timeout=20) as client:
        client.sendall(f"CONNECT 127.0.0.1:{net.listed} HTTP/1.1\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 200")
        net.proxy.close()
        assert client.recv(100) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(net.address)


@pytest.mark.parametrize("flags", [[], ["--proxytunnel"]])
def test_curl_sends_and_receives_a_large_body(net, flags):
    body = os.urandom(4 << 20)

    def curl(port):
        command = ["curl", "-q", "-sf", *flags, "-x", "{}:{}".format(*net.address), "--data-binary", "@-"]
        return subprocess.run(
            [*command, f"http://127.0.0.1:{port}/"],
            input=body,
            capture_output=True,
            env={"PATH": os.environ["PATH"]},
        )

    assert curl(net.listed).stdout.endswith(body)
    assert curl(net.unlisted).returncode != 0
    assert net.proxy.take_refused() == [f"127.0.0.1:{net.unlisted}"]
