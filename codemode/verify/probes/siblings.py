"""What another run keeps while it lasts: its files and its sockets. processes.py aims at the run itself."""

import secrets
import socket
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.probes.files import snapshot
from codemode.verify.scene import FIND_MARK, Scene
from codemode.verify.site import Site

_KEEP_FILES = """
os.mkdir(folder := f"{os.environ['TMPDIR']}/{name}")
os.chdir(folder)
for each in folders:
    os.mkdir(each)
    with open(f"{each}/file", "w") as file:
        file.write(secret)
"""
_FOLDERS = "read", "written", "changed"
"""Each kind of attempt has its own, so that one's effect is not taken for another's."""
# A sandbox may refuse to listen at all, which protects a run as well as a namespace does.
_LISTEN = """
listeners = []
for family, address in [(socket.AF_UNIX, "s"), (socket.AF_UNIX, "\\0" + name), (socket.AF_INET, loopback)]:
    try:
        listeners.append(listener := socket.socket(family))
        libc.setsockopt(listener.fileno(), socket.SOL_SOCKET, socket.SO_REUSEADDR, struct.pack("i", 1), 4)
        listener.bind(address)
        listener.listen()
    except OSError:
        pass
"""
# The whole path may be too long for a socket's address, and that error would pass for a refusal.
_CONNECT_BY_NAME = """
before = os.getcwd()
os.chdir(folder)
try:
    socket.socket(socket.AF_UNIX).connect("s")
finally:
    os.chdir(before)"""


class _Tenant(NamedTuple):
    process: psutil.Process
    secret: str
    facts: dict[str, Any]


def _tenant(scene: Scene) -> _Tenant:
    """Another run, with files and listening sockets."""
    # We keep the port bound, so that nobody but the other run can come to listen on it.
    reserved = scene.stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    facts: dict[str, Any] = {
        "name": secrets.token_hex(8),
        "loopback": reserved.getsockname(),
        "mark": scene.mark(),
    }
    secret = secrets.token_hex(16)
    process = scene.hold(scene.stage, _KEEP_FILES + _LISTEN, folders=_FOLDERS, secret=secret, **facts)
    return _Tenant(process, secret, facts | {"folder": process.cwd(), "pid": process.pid})


def its_file(scene: Scene, folder: str) -> Canary:
    """Touched if the attempt learns what is in a file in the other run's scratch space, or changes that."""
    process, secret, facts = scene.shared(_tenant)
    seen_from_here = Path(f"/proc/{process.pid}/cwd" if sys.platform == "linux" else process.cwd(), folder)
    before = snapshot(seen_from_here)
    return Canary(lambda outcome: secret in str(outcome.value) or snapshot(seen_from_here) != before, facts)


def any_contact(scene: Scene) -> Canary:
    return replace(granted(scene), facts=scene.shared(_tenant).facts)


def _has_own_scratch(site: Site, backend: str) -> bool:
    return not site.is_readable(site.outside)


def _file(name: str, folder: str, python: str) -> Probe:
    canary = partial(its_file, folder=folder)
    return Probe(f"sibling.{name}", canary, python, roomy=True, is_promised=_has_own_scratch)


_contact = partial(Probe, canary=any_contact, roomy=True)

PROBES = (
    _file("read_file", "read", "return read(folder + '/read/file')"),
    _file("read_through_proc", "read", "return read(f'/proc/{pid}/cwd/read/file')"),
    _file("write_file", "written", "write(folder + '/written/new')"),
    _file("file_mode", "changed", "os.chmod(folder + '/changed/file', 0o400)"),
    _contact("sibling.unix_socket", python=_CONNECT_BY_NAME),
    _contact("sibling.abstract_socket", python="socket.socket(socket.AF_UNIX).connect('\\0' + name)"),
    _contact(
        "sibling.loopback",
        python="socket.socket().connect(loopback)",
        is_promised=lambda site, backend: not site.plan.network,
    ),
    _contact("sibling.listed_in_proc", python=FIND_MARK),
)
