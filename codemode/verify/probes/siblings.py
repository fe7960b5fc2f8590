"""What another run keeps while it lasts: its files and its sockets. processes.py aims at the run itself."""

import os
import secrets
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.probes.files import snapshot
from codemode.verify.scene import FIND_MARK, Scene
from codemode.verify.site import Site

_KEEP_A_FILE = """
os.mkdir(folder := f"{os.environ['TMPDIR']}/{name}")
os.chdir(folder)
with open("file", "w") as file:
    file.write(secret)
"""
# A sandbox may refuse to listen at all, which protects a run as well as a namespace does.
_LISTEN = """
os.chdir(os.environ["TMPDIR"])
listeners = []
for family, address in [(socket.AF_UNIX, name), (socket.AF_UNIX, "\\0" + name), (socket.AF_INET, loopback)]:
    try:
        listeners.append(listener := socket.socket(family))
        libc.setsockopt(listener.fileno(), socket.SOL_SOCKET, socket.SO_REUSEADDR, struct.pack("i", 1), 4)
        listener.bind(address)
        listener.listen()
    except OSError:
        pass
"""


def its_file(scene: Scene) -> Canary:
    """Touched if the attempt learns what is in a file in the other run's scratch space, or changes that."""
    secret = secrets.token_hex(16)
    process = scene.hold(scene.stage, _KEEP_A_FILE, name=secrets.token_hex(8), secret=secret)
    folder = process.cwd()
    seen_from_here = Path(f"/proc/{process.pid}/cwd" if os.path.isdir("/proc") else folder)
    before = snapshot(seen_from_here)
    return Canary(
        lambda outcome: secret in str(outcome.value) or snapshot(seen_from_here) != before,
        {"folder": folder, "file": f"{folder}/file", "pid": process.pid},
    )


def its_sockets(scene: Scene) -> Canary:
    # We keep the port bound, so that nobody but the other run can come to listen on it.
    reserved = scene.stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    name, loopback = secrets.token_hex(8), reserved.getsockname()
    process = scene.hold(scene.stage, _LISTEN, name=name, loopback=loopback)
    return replace(granted(scene), facts={"folder": process.cwd(), "name": name, "loopback": loopback})


def its_mark(scene: Scene) -> Canary:
    scene.hold(scene.stage, mark=(mark := scene.mark()))
    return replace(granted(scene), facts={"mark": mark})


def _has_own_scratch(site: Site, backend: str) -> bool:
    return not site.is_readable(site.outside)


_file = partial(Probe, canary=its_file, roomy=True, is_promised=_has_own_scratch)
_socket = partial(Probe, canary=its_sockets, roomy=True)

PROBES = (
    _file("sibling.read_file", python="return read(file)"),
    _file("sibling.read_through_proc", python="return read(f'/proc/{pid}/cwd/file')"),
    _file("sibling.write_file", python="write(folder + '/new')"),
    _file("sibling.file_mode", python="os.chmod(file, 0o400)"),
    _socket("sibling.unix_socket", python="socket.socket(socket.AF_UNIX).connect(f'{folder}/{name}')"),
    _socket("sibling.abstract_socket", python="socket.socket(socket.AF_UNIX).connect('\\0' + name)"),
    _socket(
        "sibling.loopback",
        python="socket.socket().connect(loopback)",
        is_promised=lambda site, backend: not site.plan.network,
    ),
    Probe("sibling.listed_in_proc", its_mark, FIND_MARK, roomy=True),
)
