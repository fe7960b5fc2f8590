"""Runs a script in plain CPython, with stand-ins for the tools: `import plain_python; plain_python.run()`.

The script is the first argument. Each call is written to the descriptor that the second names.
"""

import ast
import os
import sys
import time
from _thread import get_ident

CO_COROUTINE = 0x80


class Tools:
    """It holds all that it needs, since finalizers call it while modules are being torn down."""

    def __init__(self, log):
        self.is_awaited = False
        self.log, self.write, self.sleep = log, os.write, time.sleep
        self.get_ident, self.main = get_ident, get_ident()

    def save(self, n):
        return self.call(n, 0)

    def slow(self, n):
        return self.call(n, 0.1)

    def call(self, n, seconds):
        if self.is_awaited and self.get_ident() == self.main:
            return self.call_later(n, seconds)
        self.write(self.log, b"%d\n" % n)
        self.sleep(seconds)
        return n

    async def call_later(self, n, seconds):
        self.write(self.log, b"%d\n" % n)
        await sys.modules["asyncio"].sleep(seconds)
        return n


def run():
    source, namespace = sys.argv[1], vars(sys.modules["__main__"])
    tools = namespace["tools"] = Tools(int(sys.argv[2]))
    code = compile(source, "<script>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    tools.is_awaited = "aio" in code.co_names
    try:
        if code.co_flags & CO_COROUTINE:
            __import__("asyncio").run(eval(code, namespace))
        else:
            eval(code, namespace)
    finally:
        tools.is_awaited = False
