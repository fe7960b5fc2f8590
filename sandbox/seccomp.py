"""Compiles the rules in syscalls.toml to BPF, on the host. Sandboxes only load the bytes."""

import errno
import itertools
import os
import struct
import sys
from functools import cache
from typing import Any

from sandbox.errors import SandboxUnavailable

_MACHINES = ("x86_64", "aarch64", "riscv64")
_NEWEST_CALL = 446  # landlock_restrict_self, on every architecture
_X32_BIT = 0x40000000
_OWN_PID = 0x7ACE1D07  # above any real pid, and unlike any other constant in a filter


@cache
def launch_filter(features: frozenset[str]) -> bytes:
    """The allow list that every Linux sandbox starts under."""
    # libseccomp has no ranges and may not know the newest names, so four instructions of ours come first.
    newer_calls = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x35, 2, 0, _X32_BIT),  # another ABI: on to the main filter, which kills it
        (0x25, 0, 1, _NEWEST_CALL),
        (0x06, 0, 0, _library().ERRNO(errno.ENOSYS)),
    ]
    return b"".join(struct.pack("HBBI", *each) for each in newer_calls) + _compile(
        "launch", features, "EPERM"
    )


@cache
def broker_filter(features: frozenset[str]) -> bytes:
    """Hands the calls that Landlock cannot judge to the init process. Empty if there are none."""
    return _compile("broker", features, "allow") if brokered_calls(features) else b""


def brokered_calls(features: frozenset[str]) -> list[str]:
    return [name for rule in _rules("broker", features) for name in rule["calls"].split()]


@cache
def worker_filter() -> tuple[bytes, bytes]:
    """The filter that a fork server's worker loads, and the four bytes in it to replace with its own pid."""
    return _compile("worker", frozenset(), "allow"), struct.pack("I", _OWN_PID)


@cache
def shared_memory_filter() -> bytes:
    return _compile("shared_memory", frozenset(), "allow")


def call_number(name: str) -> int:
    """Negative if this architecture has no such call."""
    library = _library()
    return int(library.resolve_syscall(library.Arch.NATIVE, name))


@cache
def _library() -> Any:
    if os.uname().machine not in _MACHINES or sys.maxsize < 1 << 32:
        raise SandboxUnavailable(f"the system-call filter needs a 64-bit Python on {', '.join(_MACHINES)}")
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError) as error:
        raise SandboxUnavailable(
            f"libseccomp did not load ({error}): install libseccomp2 2.5 or later"
        ) from None
    return pyseccomp


@cache
def _tables() -> dict[str, list[dict[str, Any]]]:
    import tomllib

    with open(os.path.join(os.path.dirname(__file__), "syscalls.toml"), "rb") as file:
        return tomllib.load(file)


def _rules(table: str, features: frozenset[str]) -> list[dict[str, Any]]:
    return [
        rule
        for rule in _tables()[table]
        if features.issuperset(rule.get("when", ())) and features.isdisjoint(rule.get("unless", ()))
    ]


def _compile(table: str, features: frozenset[str], default: str) -> bytes:
    library = _library()

    def action(name: str) -> int:
        named = {"allow": library.ALLOW, "notify": library.NOTIFY, "pretend": library.ERRNO(0)}
        return int(named.get(name) or library.ERRNO(getattr(errno, name)))

    program = library.SyscallFilter(action(default))
    program.set_attr(library.Attr.ACT_BADARCH, library.KILL_PROCESS)
    if table == "launch":  # as a binary tree, a long filter loads in half the time
        program.set_attr(library.Attr.CTL_OPTIMIZE, 2)
    for rule in _rules(table, features):
        # The kernel reads an int from the low half of a register, so masks stop there too.
        choices = [
            [
                library.Arg(arg["index"], library.MASKED_EQ, arg.get("mask", 0xFFFFFFFF), v)
                for v in arg["among"]
            ]
            for arg in rule.get("args", ())
        ]
        if rule.get("other_pid"):
            choices.append([library.Arg(0, library.NE, _OWN_PID)])
        for name in rule["calls"].split():
            number = call_number(name)
            if number == -1 and default == "allow":
                raise SandboxUnavailable(f"libseccomp does not know {name}: install libseccomp2 2.5 or later")
            for conditions in itertools.product(*choices) if number >= 0 else ():
                program.add_rule(action(rule.get("action", "allow")), number, *conditions)
    reading, writing = os.pipe()  # the kernel takes at most 4096 instructions, half of what a pipe holds
    with open(reading, "rb", buffering=0) as source, open(writing, "wb") as sink:
        program.export_bpf(sink)
        return source.read(1 << 16)
