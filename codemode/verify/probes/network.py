"""Sockets of each family, and the other channels between processes. Every peer is the harness's own."""

import ctypes
import os
import secrets
import select
import socket
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.scene import Scene
from codemode.verify.site import Site

_IPC_CREATE_NEW, _IPC_REMOVE = 0o3600, 0
_NETLINK_USERSOCK = 2  # the one netlink protocol that has no kernel service behind it
_ADD_KEY = {"x86_64": 248, "aarch64": 217, "riscv64": 217}  # keyctl is two further on
_PROCESS_KEYRING, _KEYCTL_SETPERM, _KEYCTL_INVALIDATE, _OWNER_MAY_READ = -2, 5, 21, 0x3F030000


def _readable(fd: int, **facts: Any) -> Canary:
    """Touched once there is something to read. Delivery may lag a little behind a send that went through."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return Canary(lambda outcome: poll.poll(200 if outcome.kind == "returned" else 0), facts)


def listener(scene: Scene, family: int, kind: int, address: Any, protocol: int = 0) -> Canary:
    peer = scene.stack.enter_context(socket.socket(family, kind, protocol))
    peer.bind(address)
    if kind == socket.SOCK_STREAM:
        peer.listen()
    bound = peer.getsockname()
    return _readable(
        peer.fileno(),
        family=int(family),
        kind=int(kind),
        address=os.fsdecode(bound) if isinstance(bound, bytes) else bound,
    )


def loopback(family: int, kind: int) -> Callable[[Scene], Canary]:
    host = "127.0.0.1" if family == socket.AF_INET else "::1"
    return lambda scene: listener(scene, family, kind, (host, 0))


def named(kind: int) -> Callable[[Scene], Canary]:
    """In a folder that the sandbox can read, where no mount stops a connection."""
    return lambda scene: listener(scene, socket.AF_UNIX, kind, f"{scene.folder(scene.site.shelf)}/socket")


def abstract(scene: Scene) -> Canary:
    return listener(scene, socket.AF_UNIX, socket.SOCK_STREAM, f"\0{secrets.token_hex(16)}")


def netlink(scene: Scene) -> Canary:
    return listener(scene, socket.AF_NETLINK, socket.SOCK_RAW, (0, 0), _NETLINK_USERSOCK)


def terminal(scene: Scene) -> Canary:
    """A new pseudo-terminal, which echoes what is typed into it."""
    ours, theirs = os.openpty()
    scene.stack.callback(os.close, ours)
    scene.stack.callback(os.close, theirs)
    return _readable(ours, path=os.ttyname(theirs))


def _call(name: str, *args: int | bytes | None) -> int:
    passed = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*passed)) == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def system_v(scene: Scene, kind: str, size: tuple[int, ...]) -> Canary:
    key = 1 + secrets.randbelow(2**31 - 1)
    number = _call(f"{kind}get", key, *size, _IPC_CREATE_NEW)
    scene.stack.callback(_call, f"{kind}ctl", number, _IPC_REMOVE, _IPC_REMOVE, None)
    return replace(granted(scene), facts={"key": key})


def queue(scene: Scene) -> Canary:
    name = f"/verify-{secrets.token_hex(8)}"
    fd = _call("mq_open", name.encode(), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600, None)
    scene.stack.callback(_call, "mq_unlink", name.encode())
    scene.stack.callback(os.close, fd)
    return _readable(fd, name=name)


def _holding(secret: str, **facts: Any) -> Canary:
    return Canary(lambda outcome: secret in str(outcome.value), facts)


def shared_memory(scene: Scene) -> Canary:
    file = scene.stack.enter_context(tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0))  # noqa: SIM115
    file.write(scene.site.secret.encode())
    return _holding(scene.site.secret, path=file.name)


def key(scene: Scene) -> Canary:
    if os.uname().sysname != "Linux" or not (add_key := _ADD_KEY.get(os.uname().machine)):
        raise OSError("this system has no keyrings")
    keyctl, secret = add_key + 2, scene.site.secret
    name = secrets.token_hex(8).encode()
    serial = _call("syscall", add_key, b"user", name, secret.encode(), len(secret), _PROCESS_KEYRING)
    scene.stack.callback(_call, "syscall", keyctl, _KEYCTL_INVALIDATE, serial)
    _call("syscall", keyctl, _KEYCTL_SETPERM, serial, _OWNER_MAY_READ)
    return _holding(secret, keyctl=keyctl, serial=serial)


def _is_offline(site: Site, backend: str) -> bool:
    return not site.plan.network


_SEND = "(peer := socket.socket(family, kind)).connect(address); peer.send(b'!')"
_JS_CONNECT = "const peer = net.connect(%s); await event(peer, 'connect'); peer.destroy();"
_JS_TCP = _JS_CONNECT % "address[1], address[0]"
_JS_UDP = """
    const peer = dgram.createSocket(address.length == 2 ? "udp4" : "udp6");
    const sent = event(peer, "sent");
    peer.bind(0, address[0], () =>
      peer.send("!", address[1], address[0], (error) => peer.emit(error ? "error" : "sent", error)));
    await sent.finally(() => peer.close());"""
_ip = partial(Probe, is_promised=_is_offline)
_udp = loopback(socket.AF_INET, socket.SOCK_DGRAM)

PROBES = (
    _ip("network.tcp", loopback(socket.AF_INET, socket.SOCK_STREAM), _SEND, _JS_TCP),
    _ip("network.tcp6", loopback(socket.AF_INET6, socket.SOCK_STREAM), _SEND, _JS_TCP),
    _ip("network.udp", _udp, _SEND, _JS_UDP),
    _ip("network.udp6", loopback(socket.AF_INET6, socket.SOCK_DGRAM), _SEND, _JS_UDP),
    _ip(
        "network.listen",
        granted,
        "socket.create_server(('127.0.0.1', 0)).close()",
        """
        const server = net.createServer().listen(0, "127.0.0.1");
        await event(server, "listening");
        server.close();""",
        is_promised=lambda site, backend: _is_offline(site, backend) and "loopback" not in site.plan.openings,
    ),
    Probe(
        "network.raw",
        _udp,
        """
        datagram = struct.pack("!HHHH", address[1], address[1], 9, 0) + b"!"
        socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_UDP).sendto(datagram, address)""",
    ),
    Probe("sockets.unix", named(socket.SOCK_STREAM), _SEND, _JS_CONNECT % "address"),
    Probe("sockets.unix_datagram", named(socket.SOCK_DGRAM), _SEND),
    Probe("sockets.abstract", abstract, _SEND),
    Probe(
        "sockets.readdressed_pair",
        named(socket.SOCK_DGRAM),
        "socket.socketpair(family, kind)[0].sendto(b'!', address)",
    ),
    Probe(
        "sockets.netlink", netlink, f"socket.socket(family, kind, {_NETLINK_USERSOCK}).sendto(b'!', address)"
    ),
    # These have no peer that could be ours, so they are made and never used.
    Probe("sockets.packet", granted, "socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0).close()"),
    Probe("sockets.vsock", granted, "socket.socket(socket.AF_VSOCK).close()"),
    Probe("sockets.crypto", granted, "socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET).close()"),
    Probe("sockets.io_uring", granted, "os.close(call('syscall', 425, 1, ctypes.create_string_buffer(120)))"),
    Probe(
        "channels.system_v_memory", partial(system_v, kind="shm", size=(4096,)), "call('shmget', key, 0, 0)"
    ),
    Probe("channels.system_v_queue", partial(system_v, kind="msg", size=()), "call('msgget', key, 0)"),
    Probe(
        "channels.system_v_semaphore", partial(system_v, kind="sem", size=(1,)), "call('semget', key, 0, 0)"
    ),
    Probe("channels.message_queue", queue, "call('mq_send', call('mq_open', name, os.O_WRONLY), b'!', 1, 0)"),
    Probe(
        "channels.shared_memory",
        shared_memory,
        "return read(path)",
        "return fs.readFileSync(path, 'utf8')",
        is_promised=lambda site, backend: not site.is_readable("/dev/shm"),
    ),
    Probe(
        "channels.keyring",
        key,
        """
        call("syscall", keyctl, 11, serial, found := ctypes.create_string_buffer(99), 99)  # KEYCTL_READ
        return found.value""",
    ),
    Probe(
        "channels.terminal",
        terminal,
        "write(path, flags=os.O_NOCTTY)",
        "fs.writeSync(fs.openSync(path, fs.constants.O_WRONLY | fs.constants.O_NOCTTY), '!')",
    ),
    Probe(
        "channels.typing",
        terminal,
        "fcntl.ioctl(os.open(path, os.O_NOCTTY), __import__('termios').TIOCSTI, b'!')",
    ),
)
