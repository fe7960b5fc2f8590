"""Runs inside a sample's sandbox, and carries out its commands, reads and writes. It stands alone.

A request arrives as four descriptors: a socket for it and its reply, and the three standard streams.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress


def execute(channel: socket.socket, command: list[str], cwd: str, env: dict[str, str]) -> int:
    """Gives the status of `command`, which is killed if the host hangs up on `channel`."""
    process = subprocess.Popen(command, cwd=cwd, env=os.environ | env, start_new_session=True)

    def kill_when_abandoned() -> None:
        channel.recv(1)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    status = process.wait()
    return 128 - status if status < 0 else status


def _without_waiting(path: str, flags: int) -> int:
    """A named pipe would otherwise hold up the open for ever."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def read(path: str, most: int) -> int:
    """Copies up to `most` bytes of the file to standard output."""
    with open(path, "rb", opener=_without_waiting) as file, open(1, "wb") as output:
        while data := file.read(min(most, 1 << 20)):
            most -= output.write(data)
    return 0


def write(path: str) -> int:
    """Copies standard input to the file."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb", opener=_without_waiting) as file:
        while data := os.read(0, 1 << 20):
            file.write(data)
    return 0


def answer(channel: socket.socket) -> None:
    """Carries out the one request on `channel`. The reply is a status, or an errno negated."""
    kind, *arguments = json.loads(channel.makefile("rb").readline())
    try:
        if kind == "execute":
            reply = execute(channel, *arguments)
        else:
            reply = read(*arguments) if kind == "read" else write(*arguments)
    except OSError as error:
        reply = -(error.errno or 1)
    channel.sendall(b"%d" % reply)


def main() -> None:
    requests = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            try:
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for stream, descriptor in enumerate(descriptors[1:]):
                    os.dup2(descriptor, stream)
                answer(socket.socket(fileno=descriptors[0]))
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
