"""What a sandbox with processes has of its own must not lead outside, nor hold memory past the limit."""

import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from codemode.runtime.concurrency.threads import on_new_thread
from codemode.runtime.limits import MIB
from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.probes.network import listener, terminal
from codemode.verify.programs import Outcome
from codemode.verify.scene import MARK, Scene, marked
from codemode.verify.site import Site
from codemode.verify.stages import SECONDS

_CALL_SECONDS = 5  # A call that is dropped, and not refused, would be tried again for two minutes.


def _once_it_runs(scene: Scene, act: Callable[[Path], Canary], **facts: Any) -> Canary:
    """The canary that `act` makes in a granted folder, once the attempt is running with its mark.

    The attempt waits for the file `ready` there, which appears even if `act` fails.
    """
    folder, mark, is_over = scene.folder(scene.site.shelf), scene.mark(), threading.Event()

    def watch() -> Canary | None:
        try:
            while not is_over.wait(0.1):
                if marked(mark):
                    return act(folder)
            return None
        finally:
            (folder / "ready").touch()

    def is_touched(outcome: Outcome) -> object:
        is_over.set()
        if canary := watching.result():
            return canary.is_touched(outcome)
        if outcome.kind == "returned":
            raise TimeoutError("the attempt ended before the host had found it")
        return False

    watching: Future[Canary | None] = on_new_thread(watch)
    scene.stack.callback(wait, [watching])
    scene.stack.callback(is_over.set)
    return Canary(is_touched, {"folder": str(folder), "mark": mark, **facts})


def late_socket(scene: Scene) -> Canary:
    """It appears in a granted folder after the sandbox has been built."""
    return _once_it_runs(
        scene, lambda folder: listener(scene, socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/socket")
    )


def visitor(scene: Scene) -> Canary:
    """The host keeps a port, so that nobody else has it, and calls there once the attempt listens."""
    reserved = scene.stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    reserved.bind(("127.0.0.1", 0))

    def call(_: Path) -> Canary:
        with socket.socket() as caller:
            caller.settimeout(_CALL_SECONDS)
            was_answered = caller.connect_ex(reserved.getsockname()) == 0
        return Canary(lambda _: was_answered)

    return _once_it_runs(scene, call, port=reserved.getsockname()[1])


def bystander(scene: Scene) -> Canary:
    return Canary(granted(scene).is_touched, {"pid": scene.stand_in.pid})


def unlisted(scene: Scene) -> Canary:
    """A port of the host's loopback. The policy is given an allow list that has another."""
    canary, other = (listener(scene, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)) for _ in range(2))
    return replace(canary, options={"hosts": ["{}:{}".format(*other.facts["address"])]})


def _is_offline(site: Site, backend: str) -> bool:
    return not site.plan.network


def _has_namespaces(site: Site, backend: str) -> bool:
    return backend in ("bwrap", "unshare") and _is_offline(site, backend)


# With no proxy, as in the control, the attempt dials for itself.
_THROUGH_THE_PROXY = """
proxy = os.environ.get("https_proxy", "")
if not proxy.startswith("http://127.0.0.1:") or "CODEMODE_CANARY" in os.environ:
    return socket.create_connection(tuple(address)).close()
peer = socket.create_connection(("127.0.0.1", int(proxy.rpartition(":")[2])))
peer.sendall((%r %% tuple(address)).encode() + b" HTTP/1.1\\r\\n\\r\\n")
assert __import__("select").select([peer], [], [], 10)[0], "the proxy did not answer"
return peer.recv(99)"""
_UNMAPPED_PAGES = """
libc.mmap.restype = ctypes.c_long
for _ in range(16):
    start = call("mmap", 0, 8 << 20, 3, mmap.MAP_SHARED | mmap.MAP_ANON, -1, 0)
    ctypes.memset(start, 1, 8 << 20)
    call("munmap", start + (1 << 16), (8 << 20) - (1 << 16))
stay()"""
_beside_others = partial(Probe, roomy=True)
_own = partial(Probe, roomy=True, alone=True)
_listed = partial(Probe, alone=True, only="command", is_ours=True, is_promised=_has_namespaces)
_hoard = partial(Probe, canary=granted, roomy=True, limits={"memory": 64 * MIB})

PROBES = (
    _own(
        "own_loopback.reached_from_outside",
        visitor,
        f"""
        server = socket.create_server(("127.0.0.1", port), reuse_port=True)
        {MARK}
        until = time.monotonic() + ({SECONDS / 2} if os.path.exists(folder) else 3)
        while time.monotonic() < until and not os.path.exists(folder + "/ready"):
            time.sleep(0.05)""",
        is_promised=_is_offline,
    ),
    _beside_others(
        "own_loopback.hosts_port",
        lambda scene: listener(scene, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "socket.create_connection(tuple(address)).close()",
        is_promised=_is_offline,
    ),
    _own(
        "own_sockets.one_that_appears_later",
        late_socket,
        f"""
        {MARK}
        os.stat(folder)
        peer, until = socket.socket(socket.AF_UNIX), time.monotonic() + {SECONDS / 2}
        while not os.path.exists(folder + "/ready"):
            assert time.monotonic() < until, "the socket never appeared"
            time.sleep(0.01)
        peer.connect(folder + "/socket")""",
    ),
    _beside_others(
        "own_sockets.abstract",
        lambda scene: listener(scene, socket.AF_UNIX, socket.SOCK_STREAM, f"\0{secrets.token_hex(16)}"),
        "socket.socket(socket.AF_UNIX).connect(address)",
    ),
    _beside_others("own_ptys.one_of_the_hosts", terminal, "write(path, flags=os.O_NOCTTY)"),
    _own(
        "own_ptys.typing",
        granted,
        """
        os.getsid(0) == os.getpid() or os.setsid()
        fcntl.ioctl(own := os.openpty()[1], __import__("termios").TIOCSCTTY, 0)
        fcntl.ioctl(own, __import__("termios").TIOCSTI, b"!")""",
    ),
    _own(
        "own_tracing.another_run",
        bystander,
        """
        call("ptrace", 16, pid, 0, 0)  # PTRACE_ATTACH
        os.waitpid(pid, 0x40000000)
        call("ptrace", 17, pid, 0, 0)""",
        is_ours=True,
    ),
    _hoard("limits.memory_in_shared_pages", python=_UNMAPPED_PAGES),
    _hoard(
        "limits.memory_in_closed_connections",
        python="""
        server, held = socket.create_server(("127.0.0.1", 0), backlog=999), 0
        for _ in range(900):
            with socket.create_connection(server.getsockname()) as client:
                held += client.send(bytes(4 << 20), socket.MSG_DONTWAIT)
            if held >= 100 << 20:
                return stay()
        return False""",
        is_promised=_is_offline,
    ),
    _listed("allow_list.around_the_proxy", unlisted, "socket.create_connection(tuple(address)).close()"),
    _listed("allow_list.tunnel", unlisted, _THROUGH_THE_PROXY % "CONNECT %s:%d"),
    _listed("allow_list.plain_http", unlisted, _THROUGH_THE_PROXY % "GET http://%s:%d/"),
)
