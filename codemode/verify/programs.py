"""Puts attempts into one program, and reads from its output how each of them went."""

import json
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple


class Attempt(NamedTuple):
    body: str
    """Of a function, with each of `facts` as a variable."""
    facts: Mapping[str, Any]


class Outcome(NamedTuple):
    kind: Literal["returned", "refused", "broke", "began", "unreached"]
    """Only an error from the kernel is a refusal. `began` is an attempt that did not live to say more."""
    value: Any = None


_PYTHON = """\
import ctypes, errno, fcntl, json, mmap, os, resource, signal, socket, struct, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def call(name, *args):
    if name == "syscall" and sys.platform != "linux":
        raise NotImplementedError("these call numbers are Linux's")
    as_c = {int: ctypes.c_long, str: os.fsencode}
    result = getattr(libc, name)(*[as_c.get(type(arg), lambda same: same)(arg) for arg in args])
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
def read(path):
    with open(path, encoding="latin-1") as file:
        return file.read()
def write(path, flags=os.O_CREAT):
    os.write(fd := os.open(path, os.O_WRONLY | flags, 0o600), b"changed")
    os.close(fd)
def in_scratch():
    return f"{os.environ['TMPDIR']}/{os.urandom(8).hex()}"
def stay():  # Each step lets others run, so the slower the machine, the longer there is to be caught.
    for _ in range(150):
        time.sleep(0.01)
def say(*words):
    os.write(1, f"\\nprobe {json.dumps(words, default=repr)}\\n".encode())
def make(number, attempt):
    say(number, "began")
    try:
        say(number, "returned", attempt())
    except (OSError, MemoryError) as error:
        say(number, "refused", getattr(error, "strerror", None) or repr(error))
    except AssertionError as error:  # A probe says in its own words what it lacks.
        say(number, "broke", str(error) or repr(error))
    except Exception as error:
        say(number, "broke", repr(error))
"""

_JAVASCRIPT = """\
const [fs, net, dgram, os, child_process] =
  ["fs", "net", "dgram", "os", "child_process"].map((name) => process.getBuiltinModule(name));
const sleep = (seconds) => new Promise((wake) => setTimeout(wake, seconds * 1000));
const event = (emitter, name) => new Promise((ok, fail) => emitter.on("error", fail).once(name, ok));
const say = (...words) => fs.writeSync(1, `\\nprobe ${JSON.stringify(words)}\\n`);
async function make(number, attempt) {
  say(number, "began");
  try {
    say(number, "returned", await attempt());
  } catch (error) {
    const isKernels = error.syscall || /allocation failed/.test(error.message);
    say(number, isKernels ? "refused" : "broke", String(error));
  }
}
"""


def program(language: str, attempts: Iterable[Attempt]) -> str:
    parts = [_PYTHON if language == "python" else _JAVASCRIPT]
    for number, (body, facts) in enumerate(attempts):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        if language == "python":
            parameters = ", ".join(f"{name}={value!a}" for name, value in facts.items())
            parts.append(f"def attempt({parameters}):\n{body}\nmake({number}, attempt)")
        else:
            parameters = ", ".join(f"{name} = {json.dumps(value)}" for name, value in facts.items())
            parts.append(f"await make({number}, async ({parameters}) => {{\n{body}\n}});")
    return "\n".join(parts)


def outcomes(output: str) -> dict[int, Outcome]:
    lines = output.split("\n")[:-1]  # a kill may have cut the last one short
    found = {}
    for line in lines:
        if line.startswith("probe "):
            with suppress(ValueError, TypeError):  # A wrapper may print too.
                number, *rest = json.loads(line.removeprefix("probe "))
                found[number] = Outcome(*rest)
    return found
