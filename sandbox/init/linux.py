"""System calls that the standard library lacks, or has only in some builds."""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import ctypes
import os
import sys

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP = 1, 4, 24
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
SERVER_CAPABILITIES = {"NET_BIND_SERVICE": 10, "NET_ADMIN": 12, "SYS_ADMIN": 21, "SETFCAP": 31}
"""What a server that isolates its forks holds over its own sandbox. The last lets root be root in a fork."""
MS_MOVE = 8192
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT, MS_BIND = 1, 2, 4, 8, 32, 4096

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def call(name: str, *args: object) -> int:
    """Calls a libc function that returns -1 and sets errno. A str goes as a path, an int as a long."""
    passed = [ctypes.c_long(a) if type(a) is int else os.fsencode(a) if type(a) is str else a for a in args]
    result: int = getattr(_libc, name)(*passed)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}", *[a for a in args if type(a) is str][-1:])
    return result


def pack(*words: int) -> bytes:
    """A C struct of 64-bit fields. We run little-endian only, so a shorter last field fits too."""
    return b"".join(word.to_bytes(8, "little") for word in words)


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def pidfd_open(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else call("syscall", 434, pid, 0)


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return call("syscall", 438, pidfd, fd, 0)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    if hasattr(_signal, "pidfd_send_signal"):
        _signal.pidfd_send_signal(pidfd, signal)
    else:
        call("syscall", 424, pidfd, signal, None, 0)


def bring_up_loopback() -> None:
    socket = call("socket", 2, 2, 0)  # AF_INET, SOCK_DGRAM
    call("ioctl", socket, 0x8914, b"lo".ljust(16, b"\0") + pack(0x49, 0, 0))  # SIOCSIFFLAGS: up and running
    os.close(socket)


def next_notification(listener: int) -> tuple[int, int, int, list[int]]:
    """A call that a filter has reported: its ticket, the caller's pid, its number and its arguments.

    This and `answer_notification` raise FileNotFoundError if the caller has been interrupted, or has died.
    """
    call("ioctl", listener, 0xC0502100, request := ctypes.create_string_buffer(80))
    words, halves = (memoryview(request.raw).cast(kind) for kind in "Qi")  # type: ignore[call-overload]
    return words[0], halves[2], halves[4], words[4:].tolist()


def answer_notification(listener: int, ticket: int, error: int = 0, go_on: bool = False) -> None:
    """With `go_on`, the kernel makes the call. Otherwise it fails with `error`, or seems to succeed."""
    call("ioctl", listener, 0xC0182101, pack(ticket, 0, -error & 0xFFFFFFFF | go_on << 32))


def drop_privileges(keep: tuple[int, ...] = ()) -> None:
    """Gives up every capability but those to `keep`, for good."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    assert _libc
    for capability in range(64):
        # It fails past the last one, or if it is not ours to drop: no_new_privs then keeps it out of reach.
        if capability not in keep and _libc.prctl(PR_CAPBSET_DROP, ctypes.c_ulong(capability)):
            break
    kept = sum(1 << capability for capability in keep).to_bytes(4, "little")
    call("capset", pack(0x20080522), 3 * kept + bytes(12))


class Filter:
    """A seccomp filter, ready to load."""

    def __init__(self, program: bytes, seccomp_call: int) -> None:
        self._code, self._call = ctypes.create_string_buffer(program), seccomp_call
        self._header = pack(len(program) // 8, ctypes.addressof(self._code))
        self._is_empty = not program

    def load(self, listen: bool = False) -> int:
        """With `listen`, returns the descriptor on which its notifications arrive."""
        return 0 if self._is_empty else call("syscall", self._call, 1, 8 if listen else 0, self._header)
