"""Puts any bytes in a worker's mouth, with no process behind them, so that a run takes microseconds."""

import json
import os
import socket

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
    b'{"type":"done","id":1,"value":{"a":[1]},"threads":1,"cpu_time":0.1,"peak_memory":9}',
    b'{"type":"done","id":1,"assigned":{"a":1}}',
    b'{"type":"done","id":1,"error":{"type":"NameError","message":"name \'add\' is not defined","line":1}}',
    b'{"type":"exit","status":-9}',
]


def echo(v):
    return v


def add(a: int, b: int = 0) -> int:
    return a + b


class Puppet(Worker):
    """Says one speech each time that the host has had a turn, and then hangs up."""

    def __init__(self, speeches):
        super().__init__(Channel())
        far, *pipes = self.channel.far_ends
        for pipe in pipes:
            os.close(pipe)
        self._far = socket.socket(fileno=far)
        script = iter([b'{"type":"ready"}\n', *(speech[:READ_BYTES] for speech in speeches if speech)])
        poll = self.channel.poll

        def speak_and_poll(*timeout):
            if speech := next(script, None):
                self._far.sendall(speech)
            else:
                self._far.shutdown(socket.SHUT_WR)
            return poll(*timeout)

        self.channel.poll = speak_and_poll

    def _greet(self):
        return os.read(self.channel.fd, READ_BYTES)

    def why_unstarted(self):
        return "a puppet"

    def _signal(self, number):
        pass

    def _new_meter(self):
        return None

    def close(self, wait=0):
        self._far.close()
        super().close()


class Theatre(CodeMode):
    def __init__(self):
        super().__init__([Tool.from_function(f, inline=True) for f in (echo, add)], limits=LIMITS)

    def play(self, *speeches):
        """The result of a run whose worker says `speeches`. Whatever they are, every view of it must work."""
        self._open().take = lambda *_: Puppet(speeches)
        result = self.run_sync("pass")
        result.text.encode()
        json.dumps(result.to_dict(), allow_nan=False, ensure_ascii=False).encode()
        assert len(result.calls) <= LIMITS.tool_calls
        assert result.ok == (result.error is None)
        return result
