"""The least that a process for each script can cost: a fork, with no sandbox, limits, output or results.

python -I -S benchmarks/bare_forks.py IN.jsonl AT_ONCE [MODULE_TO_PRELOAD...]
"""

import gc
import json
import os
import sys


def reap() -> None:
    if os.wait()[1]:
        sys.exit("a script failed")


def main(path: str, at_once: str, *modules: str) -> None:
    for name in modules:
        __import__(name)
    with open(path, "rb") as file:
        scripts = [json.loads(line)["script"] for line in file]
    gc.freeze()
    running = 0
    for script in scripts:
        if running == int(at_once):
            reap()
            running -= 1
        if not os.fork():
            exec(script, {"__name__": "__main__"})
            os._exit(0)
        running += 1
    for _ in range(running):
        reap()


if __name__ == "__main__":
    main(*sys.argv[1:])
