"""Many runs at once, one in ten misbehaving. Fails on a wrong result, a leak, or memory that keeps growing.

python benchmarks/soak.py [--runs 100000] [--at-once 64] [--loop trio|asyncio] [--backend NAME]
"""

import argparse
import gc
import sys
import time
from collections import Counter

import anyio
import psutil

from codemode import CodeMode, Limits

MIB = 2**20
MOST_GROWTH = 16 * MIB
HONEST = [
    "print(n); a = await tools.twice(n=n); a + await tools.same(n=n)",
    "print(n); tools.twice(n=n) + n",
    "import asyncio; print(n); sum(await asyncio.gather(tools.twice(n=n), tools.same(n=n)))",
]
# Each begins as the honest ones do. Its script, its limits, and the status that it must get.
MISBEHAVING = {
    "raises": ("1 / 0", {}, "error"),
    "aborts": ("import os; os.abort()", {}, "crashed"),
    "exits": ("import os; os._exit(3)", {}, "crashed"),
    "sleeps": ("import time; time.sleep(600)", {"timeout": 0.2}, "timeout"),
    "spins": ("while True: pass", {"cpu_time": 0.02}, "limit"),
    "floods output": ("while True: print('x' * 9999)", {"output": 100_000}, "limit"),
    "floods calls": ("while True: tools.twice(n=n)", {"tool_calls": 20}, "limit"),
    "hoards": ("bytearray(2**31)", {"memory": 16 * MIB}, "limit"),
    "forges": ("""import os, time; os.write(3, b'{"type":"ready"}\\n'); time.sleep(600)""", {}, "crashed"),
    "hangs in a tool": ("tools.hang()", {"timeout": 0.2}, "timeout"),
    "is cancelled": ("tools.hang()", {}, None),
}


async def twice(n: int) -> int:
    return 2 * n


def same(n: int) -> int:
    return n


async def hang() -> None:
    await anyio.sleep_forever()


async def run_one(mode, n):
    """The kind of run that this number gets, and what was wrong with its result."""
    if n % 10:
        result = await mode.run(HONEST[n % len(HONEST)], inputs={"n": n})
        is_right = (result.status, result.value, result.stdout) == ("ok", 3 * n, f"{n}\n")
        kind = "honest"
    else:
        kind = list(MISBEHAVING)[n // 10 % len(MISBEHAVING)]
        script, limits, status = MISBEHAVING[kind]
        with anyio.move_on_after(None if status else n % 97 / 1000) as scope:
            result = await mode.run(f"print(n)\n{script}", inputs={"n": n}, limits=Limits(**limits))
        if scope.cancelled_caught:
            return kind, None
        # On a busy machine a short timeout may come before the first line has run.
        first_lines = (str(n), "") if status == "timeout" else (str(n),)
        is_right = result.status == status and result.stdout.partition("\n")[0] in first_lines
    is_right &= all(call.arguments.get("n", n) == n for call in result.calls)
    return kind, None if is_right else f"run {n} ({kind}): {result.status}, {result.text[:300]!r}"


async def soak(args):
    host, numbers, kinds, wrong, memory = psutil.Process(), iter(range(1, args.runs + 1)), Counter(), [], []

    async def keep_running():
        for n in numbers:
            kind, fault = await run_one(mode, n)
            kinds[kind] += 1
            wrong.extend(filter(None, [fault]))
            if n % max(1, args.runs // 20) == 0:
                memory.append(host.memory_info().rss)
                print(f"{n:>9,} runs  {memory[-1] / MIB:6.1f} MiB  {host.num_fds()} descriptors", flush=True)

    descriptors, started = host.num_fds(), time.monotonic()
    async with (
        CodeMode([twice, same, hang], workers=args.at_once, backend=args.backend) as mode,
        anyio.create_task_group() as tasks,
    ):
        for _ in range(args.at_once):
            tasks.start_soon(keep_running)
    seconds = time.monotonic() - started
    gc.collect()
    warm = memory[len(memory) // 5 :]  # the first fifth is the warm-up
    growth = max(warm) - warm[0]
    processes, descriptors = len(host.children(recursive=True)), host.num_fds() - descriptors
    print(f"{args.runs:,} runs in {seconds:.0f} s: {', '.join(f'{n:,} {k}' for k, n in kinds.most_common())}")
    print(*wrong[:20], f"wrong results: {len(wrong)}", sep="\n")
    print(f"left behind: {processes} processes, {descriptors} descriptors")
    print(f"memory after warm-up: {warm[0] / MIB:.1f} MiB, and at most {growth / MIB:.1f} MiB more")
    return bool(wrong or processes or descriptors or growth > MOST_GROWTH)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--loop", choices=["trio", "asyncio"], default="trio")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    sys.exit(anyio.run(soak, args, backend=args.loop))
