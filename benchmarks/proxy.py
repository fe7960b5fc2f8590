"""Times downloads through the allow list's proxy, beside a direct connection, all on loopback.

python benchmarks/proxy.py
"""

import multiprocessing
import resource
import socket
import time
from concurrent.futures import ProcessPoolExecutor

from sandbox.network.hosts import AllowList
from sandbox.network.proxy import Proxy

BLOCK = bytes(1 << 20)


def serve(listener: socket.socket) -> None:
    """Answers `GET /N` with N MiB."""
    while True:
        with listener.accept()[0] as client:
            blocks = int(client.recv(4096).split()[1][1:])
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for _ in range(blocks):
                client.sendall(BLOCK)


def download(port: int, tunnel: str, target: str) -> tuple[int, float]:
    """The bytes received, and the seconds that took."""
    started, received, buffer = time.perf_counter(), 0, bytearray(1 << 20)
    with socket.create_connection(("127.0.0.1", port)) as server:
        if tunnel:
            server.sendall(f"CONNECT {tunnel} HTTP/1.1\r\n\r\n".encode())
            assert server.recv(4096).startswith(b"HTTP/1.1 200")
        server.sendall(f"GET {target} HTTP/1.1\r\n\r\n".encode())
        while size := server.recv_into(buffer):
            received += size
    return received, time.perf_counter() - started


def main() -> None:
    origin, front, relayed = (socket.create_server(("127.0.0.1", 0)) for _ in range(3))
    host = f"127.0.0.1:{origin.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=(origin,), daemon=True).start()
    ways = {
        "direct": (origin, "", ""),
        "CONNECT": (front, host, ""),
        "plain HTTP": (front, "", f"http://{host}"),
        "listed port": (relayed, "", ""),
    }
    allowed = AllowList.parse([host])
    with Proxy(allowed) as proxy, ProcessPoolExecutor(1, context) as client:
        proxy.serve(front)
        proxy.relay(relayed, *allowed.loopback[0])
        for mebibytes in (64, 2048):
            for name, (listener, tunnel, prefix) in ways.items():
                port = listener.getsockname()[1]
                received, seconds = client.submit(download, port, tunnel, f"{prefix}/{mebibytes}").result()
                assert received > mebibytes << 20
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(
                    f"{name:<12}{mebibytes:>5} MiB {received / seconds / 1e6:6.0f} MB/s; peak {peak:.1f} MiB"
                )


if __name__ == "__main__":
    main()
