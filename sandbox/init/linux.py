"""System calls that the standard library lacks, or has only in some builds."""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum
import ctypes
import os
import sys

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_CAPBSET_DROP = 1, 4, 24
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT, MS_BIND, MS_REC = 1, 2, 4, 8, 32, 4096, 16384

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


def drop_privileges() -> None:
    """Gives up every capability, for good."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    try:
        for capability in range(64):
            prctl(PR_CAPBSET_DROP, capability)
    except OSError:  # past the last one; or not ours to drop, and then no_new_privs keeps them out of reach
        pass
    call("capset", pack(0x20080522), bytes(24))


def load_filter(program: bytes, seccomp_call: int, listen: bool = False) -> int:
    """Loads a seccomp filter. With `listen`, returns the descriptor on which its notifications arrive."""
    code = ctypes.create_string_buffer(program)
    return call(
        "syscall", seccomp_call, 1, 8 if listen else 0, pack(len(program) // 8, ctypes.addressof(code))
    )
