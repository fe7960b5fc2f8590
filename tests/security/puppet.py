"""Puts any bytes in a worker's mouth, with no process behind them, so that a run takes microseconds."""

import json
import socket
from concurrent.futures import Future
from contextlib import closing

import sandbox
from codemode import CodeMode, Limits, Tool
from codemode.runtime.workers.channel import READ_BYTES, Channel
from codemode.runtime.workers.worker import Worker

LIMITS = Limits(timeout=None, tool_calls=20)
MESSAGES = [
    b'{"type":"tool_call","id":1,"tool":"echo","kwargs":{"v":[1,2.5,null,"\\u00e9"]}}',
    b'{"type":"tool_call","id":2,"tool":"add","kwargs":{"b":2},"args":[1]}',
    b'{"type":"helper","id":3,"name":"store","args":["key",{"a":1}]}',
    b'{"type":"helper","id":4,"name":"check","args":[[["add",["a"],1]]]}',
    b'{"type":"helper","id":5,"name":"search_tools","args":["add",3]}',
    b'{"type":"helper","id":6,"name":"image","args":["data:image/png;base64,iVBORw0KGgo="]}',
    b'{"type":"cancel","id":1}',
    b'{"type":"position","line":3}',
    b'{"type":"done","id":1,"value":{"a":[1]},"notes":["a timer was dropped"]}',
    b'{"type":"done","id":1,"assigned":{"a":1}}',
    b'{"type":"done","id":1,"error":{"type":"NameError","message":"name \'add\' is not defined","line":1}}',
]


def echo(v):
    return v


def add(a: int, b: int = 0) -> int:
    return a + b


class Stopped:
    """Stands in for a process that has used nothing, and that has already ended."""

    limit = None

    def __init__(self):
        self.exited = Future()
        self.exited.set_result(sandbox.Exit("exited", 0, None, None, sandbox.Usage()))

    def end_run(self):
        return sandbox.Usage()

    def __getattr__(self, _):
        return lambda *_: None


def puppet(speeches):
    """A worker that says one speech each time that the host has had a turn, and then hangs up."""
    worker = Worker(Channel())
    worker.process, far = Stopped(), socket.socket(fileno=worker.channel.far_ends.pop(0))
    worker.channel.close_far_ends()
    script = iter([b'{"type":"ready"}\n', *(speech[:READ_BYTES] for speech in speeches if speech)])
    poll = worker.channel.poll

    def speak_and_poll(*timeout):
        if speech := next(script, None):
            far.sendall(speech)
        else:
            far.shutdown(socket.SHUT_WR)
        return poll(*timeout)

    worker.channel.poll = speak_and_poll
    return worker, far


class Theatre(CodeMode):
    def __init__(self):
        super().__init__([Tool.from_function(f, inline=True) for f in (echo, add)], limits=LIMITS)

    def play(self, *speeches, **options):
        """The result of a run whose worker says `speeches`. Whatever they are, every view of it must work."""
        worker, far = puppet(speeches)
        self._engine.open().take = lambda *_: worker
        with far, closing(worker):
            result = self.run_sync("pass", **options)
        result.text.encode()
        json.dumps(result.to_dict(), allow_nan=False, ensure_ascii=False).encode()
        assert len(result.calls) <= LIMITS.tool_calls
        assert result.ok == (result.error is None)
        return result
