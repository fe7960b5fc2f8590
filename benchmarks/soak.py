"""Many runs at once, one in ten misbehaving. Fails on a wrong result, a leak, or memory that keeps growing.

python benchmarks/soak.py [--runs 100000] [--at-once 64] [--loop trio|asyncio] [--backend NAME]
python benchmarks/soak.py --policy data --runs 20000
"""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import anyio
import psutil

import sandbox
from codemode import CodeMode, Limits
from sandbox.init import linux

MIB = 2**20
MOST_GROWTH = 16 * MIB
SCRATCH = 8 * MIB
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
# With scratch space and processes there are more ways. Each daemon ends by itself, should nothing kill it.
WITH_FILES = """
import os, subprocess
assert not os.listdir()
open("mine", "w").write(str(n))
subprocess.run(["cat", "mine"]) if n % 7 == 0 else print(n, end="")
print(); n * 3"""
DAEMON = """
import os, time
if not os.fork():
    os.setsid()
    if not os.fork():
        os.closerange(0, 1024)
        time.sleep(120)
    os._exit(0)
os.wait()
"""
LITTER = """
import os
os.makedirs("/".join("d" * 40)); os.mkfifo("pipe"); os.symlink("/", "link")
for k in range(200): open(f"d/{k}", "w").close()
os.chmod("d/d", 0)
"""
ROOMY_MISBEHAVING = {
    "leaves a daemon": (DAEMON, {}, "ok"),
    "leaves a daemon and aborts": (f"{DAEMON}os.abort()", {}, "crashed"),
    "leaves a daemon and sleeps": (f"{DAEMON}time.sleep(600)", {"timeout": 0.2}, "timeout"),
    "litters": (LITTER, {}, "ok"),
    "litters and aborts": (f"{LITTER}os.abort()", {}, "crashed"),
    "fills scratch space": (
        "import time\nfor k in range(12): open(f'../{k}', 'wb').write(bytes(2**20))\ntime.sleep(600)",
        {},
        "limit",
    ),
    "floods processes": (
        "import os, time\nfor _ in range(24): os.fork() or (time.sleep(120), os._exit(0))\ntime.sleep(600)",
        {"processes": 8},
        "limit",
    ),
}


async def twice(n: int) -> int:
    return 2 * n


def same(n: int) -> int:
    return n


async def hang() -> None:
    await anyio.sleep_forever()


async def run_one(mode, n, honest, misbehaving):
    """The kind of run that this number gets, and what was wrong with its result."""
    if n % 10:
        result = await mode.run(script := honest[n % len(honest)], inputs={"n": n})
        is_right = (result.status, result.value, result.stdout) == ("ok", 3 * n, f"{n}\n")
        is_right &= result.files == ({"mine": b"%d" % n} if script is WITH_FILES else {})
        kind = "honest"
    else:
        kind = list(misbehaving)[n // 10 % len(misbehaving)]
        script, limits, status = misbehaving[kind]
        with anyio.move_on_after(None if status else n % 97 / 1000) as scope:
            result = await mode.run(f"print(n)\n{script}", inputs={"n": n}, limits=Limits(**limits))
        if scope.cancelled_caught:
            return kind, None
        # On a busy machine a short timeout may come before the first line has run.
        first_lines = (str(n), "") if status == "timeout" else (str(n),)
        is_right = result.status == status and result.stdout.partition("\n")[0] in first_lines
    is_right &= all(call.arguments.get("n", n) == n for call in result.calls)
    return kind, None if is_right else f"run {n} ({kind}): {result.status}, {result.text[:300]!r}"


def mounts():
    return len(psutil.disk_partitions(all=True))


def helpers_memory(host):
    """The memory of the helpers that outlast runs, such as fork servers and the supervisor."""
    total = 0
    for process in host.children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_info().rss * (time.time() - process.create_time() > 10)
    return total


async def soak(args):
    policy = sandbox.Policy.load(args.policy)
    honest, misbehaving = HONEST, MISBEHAVING
    if policy.scratch and policy.processes:
        policy = replace(policy, scratch=SCRATCH)
        honest, misbehaving = [*HONEST, WITH_FILES], MISBEHAVING | ROOMY_MISBEHAVING
    host, numbers, kinds, wrong, memory = psutil.Process(), iter(range(1, args.runs + 1)), Counter(), [], []

    async def keep_running():
        for n in numbers:
            kind, fault = await run_one(mode, n, honest, misbehaving)
            kinds[kind] += 1
            wrong.extend(filter(None, [fault]))
            if n % max(1, args.runs // 20) == 0:
                memory.append(host.memory_info().rss)
                held = f"{memory[-1] / MIB:6.1f} MiB  {host.num_fds()} descriptors"
                print(f"{n:>9,} runs  {held}  helpers: {helpers_memory(host) / MIB:.0f} MiB", flush=True)

    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)  # A daemon that got away then stays among our children.
    tempfile.tempdir = tempfile.mkdtemp()  # Where a backend has no mounts, scratch space lies in this.
    descriptors, mounted, started = host.num_fds(), mounts(), time.monotonic()
    async with (
        CodeMode([twice, same, hang], workers=args.at_once, backend=args.backend, policy=policy) as mode,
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
    mounted, files = mounts() - mounted, len(os.listdir(tempfile.tempdir))
    print(f"left behind: {processes} processes, {mounted} mounts, {descriptors} descriptors, {files} files")
    if not files:
        os.rmdir(tempfile.tempdir)
    print(f"memory after warm-up: {warm[0] / MIB:.1f} MiB, and at most {growth / MIB:.1f} MiB more")
    return bool(wrong or processes or mounted or descriptors or files or growth > MOST_GROWTH)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--loop", choices=["trio", "asyncio"], default="trio")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--policy", default="strict")
    args = parser.parse_args()
    sys.exit(anyio.run(soak, args, backend=args.loop))
