"""What the worst message or output that the limits allow costs the host, and the runs beside it. Linux only.

    python benchmarks/worst_message.py [--ways library http stream stalled batch] [--shapes WORD ...]

Each cell is how far the host's peak memory grew, over the size of what the script sent. Over HTTP it adds
the longest that another client waited for `1+1` meanwhile. Each cell has a fresh host. `library` reads
`text`, and `stalled` is a stream that its client does not read until the run has ended.
"""

import argparse
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from codemode import CodeMode
from codemode.guest.values import pack
from codemode.guest.wire import encode
from codemode.service.batch import run_batch

MIB = 2**20
FULL = 16 * MIB - 1000
TOKEN = "the-token-of-this-benchmark"
VALUES = {
    "empty dicts": "[{}] * 999_000",
    "distinct keys": "{f'{n:011}': 0 for n in range(999_000)}",
    "short strings": "['\\U0001f600 is short'] * 999_000",
    "quotes": f"'\"' * {FULL // 2}",
    "lines": f"'a\\nb\\n' * {FULL // 6}",
    "one emoji": f"'a' * {FULL} + '\\U0001f600'",
    "surrogates": f"'\\ud800' * {FULL * 3 // 8} + '\\U0001f600'",
    "bytes": f"bytes({FULL * 3 // 4})",
    "one integer": f"1 << {FULL * 4}",
    "small maps": "[{1: 1}] * 199_000",
    "one map": "dict.fromkeys(range(499_000), 0)",
    "deep lists": "[eval('[' * 150 + ']' * 150)] * 6600",
}
# A tool gets its arguments decoded, so each value costs an object. These come near to what is refused unread,
# and the last three are past it.
CHAIN = "[[d := {f'{%s}': d if n > m else 0} for n in range(m, m + 100)][-1] for m in range(0, %d, 100)]"
LARGEST_ARGUMENTS = {
    "most dicts": f"[{{}}] * 499_000 + ['a' * {FULL - 1_500_000}]",
    "only dicts": "[{}] * 499_000",
    "most keys": "{f'{n:025}': 'ab' for n in range(425_000)}",
    "wide keys": "{f'{n:07}\\U0001f600': '\\U0001f600' for n in range(275_000)}",
    "dicts in dicts": CHAIN % ("n:050", 285_000),
    "dicts, an emoji": f"[{{'a': {{}}}}] * 55_000 + ['a' * {FULL - 500_000} + '\\U0001f600']",
    "dicts, past it": f"[{{}}] * 499_000 + ['a' * {FULL - 1_500_000} + '\\U0001f600']",
    "chains, past it": CHAIN % ("n:028", 490_000),
    "keys, past it": "{f'{n:017}\\U0001f600': '\\U0001f600' for n in range(499_000)}",
}
USES = {"value": "{}", "argument": "tools.take(data={})", "text()": "text({})", "store()": "store('key', {})"}
OUTPUTS = {
    "two lines": "b'a\\nb\\n' * 4_000_000",
    "one line again": "b'\\n' * 16_000_000 + b'a'",
    "not UTF-8": "b'\\xff' * 16_000_000 + '\\U0001f600'.encode()",
    "control bytes": "b'\\x01' * 16_000_000 + '\\U0001f600'.encode()",
}
IMAGES = "for n in range(20): image(b'GIF89a' + bytes([n]) * (10 * 2**20 - 6))"


def take(data: Any) -> None:
    pass


TOOLS = [take]


def cases(words: list[str]) -> dict[str, tuple[str, str]]:
    """By name, a script and an expression for the bytes that it sends."""
    found = {
        f"{use}: {name}": (template.format(value), f"len(encode(pack({value})))")
        for use, template in USES.items()
        for name, value in VALUES.items()
    }
    for name, value in LARGEST_ARGUMENTS.items():
        found[f"argument: {name}"] = USES["argument"].format(value), f"len(encode(pack({value})))"
    for name, data in OUTPUTS.items():
        found[f"output: {name}"] = f"import sys\n_ = sys.stdout.buffer.write({data})", f"len({data})"
    found["twenty images"] = IMAGES, str(200 * MIB)
    return {name: case for name, case in found.items() if not words or any(word in name for word in words)}


class Peak:
    """How far a process's resident memory rises from now on."""

    def __init__(self, pid: int) -> None:
        self._folder = Path(f"/proc/{pid}")
        (self._folder / "clear_refs").write_text("5")
        self._before = self._read()

    def _read(self) -> int:
        return int(re.findall(r"VmHWM:\s+(\d+)", (self._folder / "status").read_text())[0]) * 1024

    @property
    def growth(self) -> int:
        return self._read() - self._before


def in_library(script: str) -> int:
    with CodeMode(TOOLS) as cm:
        cm.run_sync("tools.take(1)")
        peak = Peak(os.getpid())
        assert cm.run_sync(script).text
        return peak.growth


def in_batch(script: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        for name, source in (("warm", "tools.take(1)"), ("measured", script)):
            Path(folder, name).write_text(json.dumps({"id": 1, "script": source}))
            peak = Peak(os.getpid())
            run_batch(Path(folder, name), Path(folder, f"{name}.out"), tools=TOOLS)
        return peak.growth


def post(port: int, script: str, way: str = "http") -> None:
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    body = json.dumps({"script": script, "stream": way != "http"})
    client.request("POST", "/v1/run", body, {"Authorization": f"Bearer {TOKEN}"})
    response = client.getresponse()
    assert response.status == 200
    time.sleep(3 if way == "stalled" else 0)
    while response.read(MIB):
        pass
    client.close()


def over_http(script: str, way: str) -> tuple[int, float]:
    command = [sys.executable, "-m", "codemode", "serve", "--port", "0", "--tools", __file__]
    env = {**os.environ, "CODEMODE_TOKEN": TOKEN}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"//\S+:(\d+)", line)))
            post(port, "tools.take(1)")
            peak, longest = Peak(server.pid), 0.0
            with ThreadPoolExecutor(1) as thread:
                worst = thread.submit(post, port, script, way)
                while not worst.done():
                    began = time.monotonic()
                    post(port, "1+1")
                    longest = max(longest, time.monotonic() - began)
                    time.sleep(0.02)
                worst.result()
            return peak.growth, longest
        finally:
            server.terminate()


def measure(script: str, size: int, way: str) -> str:
    if way in ("library", "batch"):
        growth = int(subprocess.check_output([sys.executable, __file__, "--host", way, script]))
        return f"{growth / size:.1f}x"
    growth, longest = over_http(script, way)
    return f"{growth / size:.1f}x {longest:.2f} s"


def main() -> None:
    ways = ["library", "http", "stream", "stalled", "batch"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--shapes", nargs="+", default=[], help="words in the names of the rows to run")
    parser.add_argument("--host", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.host:
        way, script = args.host
        print((in_library if way == "library" else in_batch)(script))
        return
    print(f"{'':28}{'MiB':>6}", *(f"{way:>14}" for way in args.ways))
    for name, (script, expression) in cases(args.shapes).items():
        size = eval(expression, {"encode": encode, "pack": pack})
        cells = (f"{measure(script, size, way):>14}" for way in args.ways)
        print(f"{name:28}{size / MIB:6.1f}", *cells, flush=True)


if __name__ == "__main__":
    main()
