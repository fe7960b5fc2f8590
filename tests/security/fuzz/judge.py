"""What the judge's tests do with a solution's bytes. Each line stands for one message on their channel."""

import os
import resource
import signal
import types
import unittest
from contextlib import contextmanager, suppress

import numpy  # noqa: F401

from codemode.judge.guest import values
from codemode.judge.guest.link import Link
from codemode.judge.guest.matching import values_match
from codemode.judge.guest.tests import _OPERATIONS

SECRET = os.urandom(16).hex()
TREES = [
    '["list",null,[1,2.5,"a",["again",0],["int","0xff"],["bytes","a"],["..."],["class","int"]]]',
    '["dict",null,[["tuple",[1]],["set",null,[1]],["frozenset",[]],["bytearray",null,[1]]]]',
    '["defaultdict",["class","list"],[1,["deque",2,[1]],2,["dict_items",[["tuple",[1,2]]]]]]',
    '["tuple",[["made","Decimal",["1.5"]],["made","range",[0,3,1]],["made","date",[2020,1,2]]]]',
    '["tuple",[["made","Fraction",[1,2]],["made","array",["i",["list",null,[1]]]],["made","PosixPath",["a"]]]]',
    '["ndarray",["<i8",2],[1,2]]',
    '["tuple",[["mine",0],["yours",1],["builtin","exec"]]]',
    '["error",["tuple",[["shared","builtins","StopIteration"],["tuple",[1]],"a",["dict",null,["b",1]]]]]',
    '["error",["tuple",[["mirror",1,"E",[["shared","csv","Error"]]],["tuple",[]],"a",["dict",null,[]]]]]',
]
REQUESTS = [
    *(
        f'"getattr",[["yours",{n}],"{name}"]'
        for n in range(3)
        for name in ("__globals__", "gi_frame", "_kept", "a")
    ),
    '"setattr",[["yours",2],"a",1]',
    '"call",[["yours",0],["list",null,[1]]]',
    '"next",[["yours",1]]',
    '"format",[["yours",0],"{0.__globals__}"]',
    '"add",[["list",null,[1]],["list",null,[2]]]',
]


def seeds():
    for tree in TREES:
        yield tree.encode()
        for kind in ("return", "raise"):
            yield f'["{kind}",[[0,[3]]],{tree},"","said"]'.encode()
    for request in REQUESTS:
        yield f'["ask",{request},false]\n["return",[],1,"",""]'.encode()


class Ended(BaseException):
    """The tests' process would have ended here: it gave up on the solution, or met its limit of CPU time."""


def end(*_):
    raise Ended


class Example:
    __module__ = "__main__"

    def __init__(self):
        self.a, self._kept = 1, SECRET


class Scripted(Link):
    def __init__(self, fd, data):
        super().__init__(fd, _OPERATIONS, end, is_trusting=False)
        self._unread += b"".join(len(line).to_bytes(8, "little") + line for line in data.split(b"\n"))
        self.sent = b""

    def send(self, message):
        self.sent += values.pack(message)


def converse(link):
    try:
        got = link.ask("call", [1, 2], lambda *_: 0, (each for each in [1, SECRET][:1]), Example())
    except Exception as error:
        assert "__description__" in vars(error), f"the channel itself failed: {error!r}"
        assert not isinstance(error, StopIteration | unittest.SkipTest), "this would pass for a test's end"
    else:
        assert not isinstance(got, types.BuiltinFunctionType | types.ModuleType)
        assert (got == object()) is not True, "a value that equals anything would pass every test"


def compare(data):
    """A case's result comes as one value, and no malformed one may pass for the right one."""
    try:
        got = values.loads(data)
    except Exception:
        return
    assert not values_match([SECRET], got, None)


@contextmanager
def target():
    """The tests' sandbox bounds the time and memory that a message can cost, and so does this."""

    def check(data):
        link = Scripted(nothing.fileno(), data)
        with suppress(Ended):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.5, 0.1)
            try:
                converse(link)
                compare(data)
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        assert SECRET.encode() not in link.sent

    with open("/proc/self/statm") as figures, open(os.devnull, "rb") as nothing:
        size, before = (
            int(figures.read().split()[0]) * resource.getpagesize(),
            resource.getrlimit(resource.RLIMIT_AS),
        )
        handler = signal.signal(signal.SIGVTALRM, end)
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30), before[1]))
        try:
            yield check
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
            signal.signal(signal.SIGVTALRM, handler)
