"""All that the host does with a worker's bytes, from the line decoder to the rendered result."""

from contextlib import contextmanager

import codemode.runtime.rendering
import codemode.tools.declarations
import codemode.tools.search  # noqa: F401
from codemode.guest.values import TAG
from tests.security.puppet import MESSAGES, Theatre

TAGGED = {
    "bytes": '"AA=="',
    "str": '"ANg="',
    "int": '"0xfffffffffffffffff"',
    "float": '"nan"',
    "map": "[[1],2]",
}
HELPERS = ("load", "show", "all_tools", "describe_tool", "names", "find", "last_output")


def seeds():
    yield from MESSAGES
    for name in HELPERS:
        yield b'{"type":"helper","id":1,"name":"%b","args":["add"]}' % name.encode()
    for tag, content in TAGGED.items():
        value = f'{{"{TAG}":"{tag}","v":{content}}}'.encode()
        yield b'{"type":"done","id":1,"value":%b}' % value
        yield b'{"type":"tool_call","id":1,"tool":"echo","kwargs":{"v":%b}}' % value
        yield b'{"type":"helper","id":1,"name":"store","args":[%b,%b]}' % (value, value)


@contextmanager
def target():
    with Theatre() as theatre:
        yield lambda data: theatre.play(data + b"\n")
