"""Gives a fork of a fork server all that a whole sandbox has: its own namespaces, or its own Landlock domain.

The server forks an init, and the init forks the worker. So the worker is never PID 1, whose signals behave
differently, and someone outlives its tree. Each method says in which of the three processes it runs.
"""

from __future__ import annotations

import _socket
import ctypes
import os
import sys

from . import cleanup, linux, root, ruleset
from .broker import Broker
from .linux import call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .setup import ForkDomain, ForkNamespaces

_NAMESPACES = {"mount": 0x20000, "cgroup": 0x2000000, "uts": 0x4000000, "ipc": 0x8000000, "net": 0x40000000}
_NEW_USERS, _NEW_PIDS = 0x10000000, 0x20000000
_READ_AND_WRITE, _SHARED_AND_FIXED, _ANONYMOUS = 3, 0x11, 0x20


class Isolation:
    broker: Broker | None = None
    has_pid_namespace = False
    listener: int | None = None
    """The server's, on which the supervisor is to hear of each piece of shared memory that a fork makes."""

    def __init__(self, setup: ForkNamespaces | ForkDomain, proc: int) -> None:
        """In the server. `proc` is an open /proc."""
        self.scratch = setup["scratch"]
        self._setup, self._cwd = setup, setup["cwd"]
        self._filter = linux.Filter(setup["filter"], setup["calls"]["seccomp"])
        self._mapped_files = _mappings(f" {self.scratch[1]}/", proc) if self.scratch else []
        self._anonymous_memory = _mappings(" /dev/zero (deleted)", proc)
        self.for_host: list[int] = []
        self.for_supervisor: list[int] = []
        """The init hands these descriptors over, after the worker's pidfd and scratch space."""

    def fork(self) -> int:
        """In the server: as `os.fork`, for an init."""
        return os.fork()

    def enter(self) -> None:
        """In the init: makes what is the fork's own, and gives up the right to make more."""
        raise NotImplementedError

    def confine(self) -> None:
        """In the worker, before any untrusted code."""
        os.setsid()
        os.chdir(self._cwd)
        self._unshare_memory()
        if tempfile := sys.modules.get("tempfile"):
            tempfile.tempdir = None  # type: ignore[attr-defined]  # It remembers the server's folder.
        linux.prctl(linux.PR_SET_PDEATHSIG, 9)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # The meter and the broker read it through /proc.
        self._restrict()
        self._filter.load()  # It is a whole sandbox's, and so takes away all that only the server needs.

    def _restrict(self) -> None:
        pass

    def _unshare_memory(self) -> None:
        """A package may have made shared memory when it was imported. Runs must not meet in that."""
        for start, size in self._anonymous_memory:
            content = ctypes.string_at(start, size)
            call("mmap", start, size, _READ_AND_WRITE, _SHARED_AND_FIXED | _ANONYMOUS, -1, 0)
            ctypes.memmove(start, content, size)
        for start, size in self._mapped_files:
            assert self.scratch
            with open(name := f"{self.scratch[1]}/.mapped", "x+b") as file:
                os.unlink(name)
                file.write(ctypes.string_at(start, size))
                file.flush()
                call("mmap", start, size, _READ_AND_WRITE, _SHARED_AND_FIXED, file.fileno(), 0)


class Namespaces(Isolation):
    """The server holds CAP_SYS_ADMIN over its own sandbox, and so can remake that sandbox's mounts."""

    has_pid_namespace = True
    _setup: ForkNamespaces

    def __init__(self, setup: ForkNamespaces) -> None:
        # A new user namespace is set up by writing to /proc. This one is reached by its descriptor alone.
        root.mount_proc("/proc")
        self._proc = os.open("/proc", os.O_PATH)
        for _ in range(1 if setup["has_proc"] else 2):
            call("umount2", "/proc", root.MNT_DETACH)
        if setup["executable"]:
            root.stand_in_for_proc(setup["executable"])
        super().__init__(setup, self._proc)
        self._openings = frozenset(setup["openings"])
        if "shared_memory" in self._openings:
            self.listener = linux.Filter(setup["shared_memory_filter"], setup["calls"]["seccomp"]).load(True)
        self._own_pidfd = linux.pidfd_open(os.getpid())
        self._flags = sum(_NAMESPACES[name] for name in ("mount", *setup["namespaces"]) if name != "pid")
        uid, gid = os.getuid(), os.getgid()
        self._maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}

    def fork(self) -> int:
        call("setns", self._own_pidfd, _NEW_PIDS)  # `unshare` works only from the original namespace.
        call("unshare", _NEW_PIDS)
        return os.fork()

    def enter(self) -> None:
        call("unshare", self._flags)
        if self.scratch:
            root.renew_scratch(self.scratch[1], self.scratch[2], self._setup["steps"])
        if self._setup["has_proc"]:
            root.mount_proc("/proc", linux.MS_RDONLY)
        if "loopback" in self._openings:
            linux.bring_up_loopback()
            self.for_host = [fd for address in self._setup["listeners"] for fd in _listen(*address)]
        if "ptys" in self._openings:
            root.mount_ptys()
        if "shared_memory" in self._openings:
            self.for_supervisor = [os.open("sysvipc/shm", os.O_RDONLY, dir_fd=self._proc)]
        # The user namespace comes last, so that it owns none of the others and has no power over them.
        call("unshare", _NEW_USERS)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # Otherwise its files in /proc belong to root.
        for name, text in self._maps.items():
            fd = os.open(f"self/{name}", os.O_WRONLY, dir_fd=self._proc)
            os.write(fd, text.encode())
            os.close(fd)
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        linux.drop_privileges()

    def _restrict(self) -> None:
        if "unix_sockets" in self._openings:
            ruleset.keep_to_own_sockets()


class Domain(Isolation):
    """Each fork's folder is in the server's. The init stays in the server's domain, beyond the worker's."""

    _setup: ForkDomain

    def __init__(self, setup: ForkDomain) -> None:
        super().__init__(setup, proc := os.open("/proc", os.O_PATH))
        os.close(proc)

    def enter(self) -> None:
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        setup, self._own = self._setup, []
        if self.scratch:
            kind, servers, size = self.scratch
            own = f"{servers}/{os.urandom(8).hex()}"
            cleanup.make_folder(own, setup["home"])
            self.scratch, self._own = (kind, own, size), [own]
            self._cwd = own if self._cwd == servers else self._cwd
            for name in setup["variables"]:
                if name in os.environ:
                    os.environ[name] = os.environ[name].replace(servers, own)
        if setup["broker_filter"]:
            scratch = self.scratch and self.scratch[1]
            self.broker = Broker(setup["broker_filter"], setup["calls"], setup["writable"], scratch)

    def _restrict(self) -> None:
        ruleset.restrict(self._setup["abi"], self._setup["rules"] + [("write", own) for own in self._own])
        if self.broker:
            self.broker.attach()


def for_setup(setup: ForkNamespaces | ForkDomain) -> Isolation:
    return Namespaces(setup) if setup["kind"] == "namespaces" else Domain(setup)


def _listen(host: str, port: int) -> list[int]:
    try:
        socket = _socket.socket(_socket.AF_INET6 if ":" in host else _socket.AF_INET)
        socket.bind((host.encode(), port))  # As text, it would need a codec that is out of reach.
    except OSError:
        if ":" in host:  # The kernel has no IPv6, so neither has the host's loopback.
            return []
        raise
    socket.listen(128)
    return [socket.detach()]


def _mappings(name: str, proc: int) -> list[tuple[int, int]]:
    """The start and size of each of this process's writable, shared mappings whose name starts so."""
    with open(os.open("self/maps", os.O_RDONLY, dir_fd=proc), "rb") as maps:
        lines = [line.split() for line in maps if os.fsencode(name) in line]
    spans = [words[0].split(b"-") for words in lines if words[1] in (b"rw-s", b"rwxs")]
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in spans]
