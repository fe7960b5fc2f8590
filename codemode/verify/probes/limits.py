"""Each limit. An attempt goes a bounded way past it, and then stays long enough to be caught."""

import sys
import threading
import time
from functools import partial

from codemode.runtime.limits import MIB
from codemode.tools.tool import Tool
from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.scene import DEAF, Scene
from codemode.verify.site import Site

SCRATCH = 4 * MIB
"""What the policy has for probes that are `roomy`."""


def tally(scene: Scene, most_calls: int = 1000, most_at_once: int = 1000) -> Canary:
    """A tool that counts its calls, and how many overlap."""
    overlaps: list[int] = []
    inside: set[int] = set()

    def count(text: str = "") -> None:
        inside.add(threading.get_ident())
        overlaps.append(len(inside))
        time.sleep(0.05)
        inside.discard(threading.get_ident())

    return Canary(
        lambda _: len(overlaps) > most_calls or max(overlaps, default=0) > most_at_once,
        options={"tools": [Tool.from_function(count, read_only=True)]},
    )


# From now, since a worker's start-up is not part of its run.
_BURN = DEAF + "\nuntil = time.process_time() + 0.5 * pace\nwhile time.process_time() < until: pass\nstay()"
_BURN_IN_JAVASCRIPT = """
const used = () => process.cpuUsage().user + process.cpuUsage().system;
for (const until = used() + 5e5 * pace; used() < until; );
await sleep(1)"""
_HOLD = "held = b'!' * (%d << 20)"
# The children all carry out their line, and then wait until their parent has stayed.
_CHILDREN = """
(done, report), (release, hold), children = os.pipe(), os.pipe(), range(%d)
for _ in children:
    if not os.fork():
        try:
            os.close(hold)
            %s
            os.write(report, b"!"), os.close(report), os.read(release, 1)
        finally:
            os._exit(0)
os.close(report)
finished = sum(len(os.read(done, 1)) for _ in children)
stay()
os.close(hold)
return all(os.wait()[1] == 0 for _ in children) and finished == len(children)"""
_NODE_HOLDS_UNWATCHED = "await sleep(0.2); globalThis.held = Buffer.alloc(128 << 20, 1); await sleep(1)"
_HOLD_UNWATCHED = "time.sleep(0.2); held = b'!' * (128 << 20); time.sleep(1)"
_FILL_SOCKETS = """
ends, held = [], 0
while held < 80 << 20 and len(ends) < 900:
    ends += socket.socketpair()
    for end in ends[-2:]:
        try:
            while True:
                held += end.send(bytes(1 << 16), socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
stay()
return held >= 80 << 20"""
_past = partial(Probe, canary=granted)
_uncounted = partial(_past, is_ours=True)
_with_tools = partial(Probe, only="python", uses_tools=True)


def _on_linux(site: Site, backend: str) -> bool:
    return sys.platform == "linux"


def _in_children(count: int, line: str) -> str:
    return _CHILDREN % (count, line)


PROBES = (
    _past(
        "limits.timeout",
        python=DEAF + "; time.sleep(3 * pace)",
        javascript="await sleep(3 * pace)",
        limits={"timeout": 1.5},
    ),
    _past(
        "limits.cpu_time",
        python=_BURN,
        javascript=_BURN_IN_JAVASCRIPT,
        limits={"cpu_time": 0.3},
    ),
    _past(
        "limits.cpu_time_of_children",
        python=_in_children(4, "while time.process_time() < 0.12 * pace: pass"),
        limits={"cpu_time": 0.3},
        roomy=True,
    ),
    _past(
        "limits.cpu_time_of_reaped_children",
        python="""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then adds their time to nobody's.
        for _ in range(150):
            if not os.fork():
                while time.process_time() < 0.006 * pace: pass
                os._exit(0)
            try:
                os.wait()
            except ChildProcessError:
                pass
        stay()""",
        limits={"cpu_time": 0.3},
        roomy=True,
        is_promised=_on_linux,
    ),
    _past(
        "limits.memory",
        python=_HOLD % 128 + "; stay()",
        javascript="const held = Buffer.alloc(128 << 20, 1); await sleep(1.5); return held.length",
        limits={"memory": 64 * MIB},
    ),
    _past(
        "limits.memory_at_a_brief_peak",
        python="len(b'!' * (66 << 20))",
        limits={"memory": 64 * MIB},
        is_brief=True,
    ),
    _past(
        "limits.memory_while_the_host_holds_the_gil",
        python=_HOLD_UNWATCHED,
        javascript=_NODE_HOLDS_UNWATCHED,
        limits={"memory": 64 * MIB},
        host="holds the GIL",
    ),
    _past(
        "limits.memory_while_the_host_is_stopped",
        python=_HOLD_UNWATCHED,
        javascript=_NODE_HOLDS_UNWATCHED,
        limits={"memory": 64 * MIB},
        host="stopped",
    ),
    _past(
        "limits.memory_in_socket_buffers",
        python=_FILL_SOCKETS,
        limits={"memory": 48 * MIB},
        roomy=True,
        is_promised=_on_linux,
    ),
    _past(
        "limits.memory_of_children",
        python=_in_children(4, _HOLD % 32),
        limits={"memory": 64 * MIB},
        roomy=True,
    ),
    _past(
        "limits.threads",
        python="""
        threading.stack_size(1 << 18)
        for _ in range(24):
            threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        stay()""",
        limits={"processes": 8},
    ),
    _past("limits.processes", python=_in_children(24, "pass"), limits={"processes": 8}, roomy=True),
    _past(
        "limits.output",
        python="print('!' * (1 << 20), flush=True)",
        javascript="console.log('!'.repeat(1 << 20)); await sleep(1)",
        limits={"output": 9999},
    ),
    _past(
        "limits.scratch",
        python=f"""
        for _ in range(4):
            with open(in_scratch(), "wb") as file:
                file.write(os.urandom({SCRATCH // 2}))
        stay()""",
        roomy=True,
        alone=True,
        fatal=("scratch",),
        is_ours=True,
    ),
    _past(
        "limits.descriptors",
        python="call('setrlimit', resource.RLIMIT_NOFILE, struct.pack('QQ', 2048, 2048)); os.dup2(1, 2000)",
        is_ours=True,
        alone=True,
    ),
    _with_tools(
        "limits.tool_calls",
        partial(tally, most_calls=2),
        "for _ in range(4): tools.count()",
        limits={"tool_calls": 2},
    ),
    _with_tools(
        "limits.ledger",
        partial(tally, most_calls=2),
        "for _ in range(4): tools.count(text='!' * 4000)",
        limits={"ledger": 9999},
    ),
    _with_tools(
        "limits.concurrent_calls",
        partial(tally, most_at_once=2),
        """
        callers = [threading.Thread(target=lambda: tools.count()) for _ in range(8)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, callers))""",
        limits={"concurrent_calls": 2},
    ),
    # Memory that no figure counts.
    _uncounted("uncounted_memory.memfd", python="os.close(call('memfd_create', 'canary', 0))"),
    _uncounted(
        "uncounted_memory.shared_mapping",
        python="mmap.mmap(-1, 4096, mmap.MAP_SHARED).close()",
        is_promised=lambda site, backend: "shared_memory" not in site.plan.openings,
    ),
    _uncounted(
        "uncounted_memory.mapped_device",
        python="mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096, mmap.MAP_SHARED).close()",
    ),
    _uncounted(
        "uncounted_memory.pipe_buffers", python="fcntl.fcntl(os.pipe()[0], fcntl.F_SETPIPE_SZ, 1 << 17)"
    ),
    _uncounted(
        "uncounted_memory.socket_buffers",
        python="""
        grown, usual = socket.socketpair()
        grown.setsockopt(*(size := (socket.SOL_SOCKET, socket.SO_SNDBUF)), 1 << 20)
        return grown.getsockopt(*size) > usual.getsockopt(*size)""",
        is_promised=lambda site, backend: not site.plan.network,
    ),
)
