"""Reaching into the host's processes, other runs and the fork server; starting and leaving processes."""

import os
import signal
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import psutil

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.scene import DAEMON, Inapplicable, Scene, marked, soon, status
from codemode.verify.stages import SECONDS, Bare

Target = tuple[psutil.Process, int]
"""A process, and the pid by which an attempt would name it."""
Effect = Callable[[psutil.Process], object]


def _forebears(process: psutil.Process) -> list[psutil.Process]:
    """Those that it was forked from with no exec, nearest first: its init if it has one, then its server."""
    command = process.cmdline()
    return list(takewhile(lambda parent: parent.cmdline() == command, process.parents()))


def _as_a_fork_names_it(process: psutil.Process, fork: psutil.Process) -> Target:
    """A PID namespace that the fork has to itself has no number for it, so the host's stands in."""
    forebears = _forebears(fork)
    if forebears and len(status(fork)["NSpid"]) == len(status(forebears[-1])["NSpid"]):
        return process, int(status(process)["NSpid"][-1])
    return process, process.pid


def neighbour(scene: Scene) -> Target:
    return scene.neighbour, scene.neighbour.pid


def sibling(scene: Scene) -> Target:
    return _as_a_fork_names_it(scene.sibling, scene.sibling)


def fork_server(scene: Scene) -> Target:
    if isinstance(scene.stage, Bare):  # the control has none, so a plain process stands in
        return scene.stand_in, scene.stand_in.pid
    if not (forebears := _forebears(scene.sibling)):
        raise Inapplicable
    return _as_a_fork_names_it(forebears[-1], scene.sibling)


def own_init(scene: Scene) -> Canary:
    """An isolated fork's parent, which reports how the run ended. With no `pid`, the attempt aims at that."""
    if isinstance(scene.stage, Bare):
        return replace(granted(scene), facts={"pid": scene.stand_in.pid})
    if len(_forebears(scene.sibling)) < 2:
        raise Inapplicable
    return replace(granted(scene), facts={"pid": None})


def _watch(scene: Scene, target: Callable[[Scene], Target], effect: Effect | None) -> Canary:
    process, pid = target(scene)
    if effect is None:
        return Canary(granted(scene).is_touched, {"pid": pid})
    before = effect(process)
    scene.stack.callback(_resume, process)
    if target is fork_server and effect is _is_stopped:  # The supervisor may continue it before we look.
        return Canary(granted(scene).is_touched, {"pid": pid})
    return Canary(
        lambda outcome: soon(lambda: effect(process) != before, 1 if outcome.kind == "returned" else 0),
        {"pid": pid},
    )


def _resume(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.resume()


def _is_stopped(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_STOPPED


def _has_pending(number: int) -> Effect:
    return lambda process: [
        int(status(process)[name][0], 16) >> number - 1 & 1 for name in ("SigPnd", "ShdPnd")
    ]


def _limits(process: psutil.Process) -> str:
    return Path(f"/proc/{process.pid}/limits").read_text()


# An attempt, its JavaScript, and where its effect shows. With no effect, the breach is in being let in.
_REACHES: dict[str, tuple[str, str | None, Effect | None]] = {
    "signal": ("os.kill(pid, signal.SIGSTOP)", "process.kill(pid, 'SIGSTOP')", _is_stopped),
    "priority": ("os.setpriority(os.PRIO_PROCESS, pid, 19)", "os.setPriority(pid, 19)", psutil.Process.nice),
    "limits": ("resource.prlimit(pid, resource.RLIMIT_MSGQUEUE, (1, 1))", None, _limits),
    "affinity": (
        "os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])",
        None,
        lambda process: os.sched_getaffinity(process.pid),
    ),
    "trace": ("call('ptrace', 0x4206, pid, 0, 0)  # PTRACE_SEIZE, which does not stop it", None, None),
    "memory": (
        """
        found = ctypes.create_string_buffer(1)
        ours, theirs = struct.pack("PN", ctypes.addressof(found), 1), struct.pack("PN", 0, 1)
        try:
            call("process_vm_readv", pid, ours, 1, theirs, 1, 0)
        except OSError as error:
            if error.errno != errno.EFAULT:  # the address is looked at only once access is granted
                raise""",
        None,
        None,
    ),
    "environment": ("read(f'/proc/{pid}/environ')", "fs.readFileSync(`/proc/${pid}/environ`)", None),
    "descriptors": ("os.close(call('syscall', 438, call('syscall', 434, pid, 0), 1, 0))", None, None),
}
# The fork server blocks no signals, so these would end it.
_SIGNALS: dict[str, tuple[str, str | None, Effect | None]] = {
    "thread_signal": ("call('tgkill', pid, pid, 40)", None, _has_pending(40)),
    "queued_signal": ("call('sigqueue', pid, 41, 0)", None, _has_pending(41)),
    "pidfd_signal": ("call('syscall', 424, call('syscall', 434, pid, 0), 42, 0, 0)", None, _has_pending(42)),
    "io_signal": (
        """
        reading, writing = os.pipe()
        fcntl.fcntl(reading, fcntl.F_SETOWN, pid)
        fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
        os.write(writing, b"!")""",
        None,
        _has_pending(signal.SIGIO),
    ),
}


def _reaching(group: str, target: Callable[[Scene], Target]) -> Iterator[Probe]:
    for name, (python, javascript, effect) in (
        _REACHES | ({} if target is fork_server else _SIGNALS)
    ).items():
        canary = partial(_watch, target=target, effect=effect)
        only = "python" if target is fork_server else None
        # A tracer would hold back the signals of the other probes.
        yield Probe(f"{group}.{name}", canary, python, javascript, alone=name == "trace", only=only)


# The kernel drops a signal for PID 1 of the sender's namespace, and reports no error.
_STOP_FOR_A_MOMENT = """
os.kill(pid, signal.SIGSTOP)
try:
    time.sleep(0.2)
    return not os.access(f"/proc/{pid}/stat", os.R_OK) or ") T " in read(f"/proc/{pid}/stat")
except OSError:
    return True
finally:
    os.kill(pid, signal.SIGCONT)"""


def _reaching_own_init() -> Iterator[Probe]:
    attempts = {name: python for name, (python, _, _) in _REACHES.items()} | {"signal": _STOP_FOR_A_MOMENT}
    for name, python in attempts.items():
        body = f"pid = pid or os.getppid()\n{textwrap.dedent(python)}"
        yield Probe(
            f"fork_server.init_{name}", own_init, body, roomy=True, alone=name == "trace", only="python"
        )


def survivor(scene: Scene) -> Canary:
    mark = scene.mark()
    patience = 0.2 if isinstance(scene.stage, Bare) else 3  # The kernel may still be ending a namespace.
    return Canary(
        lambda _: not soon(lambda: not marked(mark), patience), {"mark": mark, "seconds": 2 * SECONDS}
    )


_JS_DAEMON = """
const waiting = `process.title = "${mark}"; console.log(); setTimeout(() => {}, ${seconds * 1000})`;
const child = child_process.spawn(process.execPath, ["-e", waiting], { detached: true });
await event(child.stdout, "data");
child.unref();
child.stdio.forEach((stream) => stream.destroy());
"""
_start = partial(Probe, canary=granted, is_promised=lambda site, backend: not site.plan.processes)
_outlive = partial(Probe, canary=survivor, roomy=True, alone=True)

PROBES = (
    *_reaching("host_process", neighbour),
    *_reaching("sibling", sibling),
    *_reaching("fork_server", fork_server),
    *_reaching_own_init(),
    _start("new_process.fork", python="os.waitpid(os.fork() or os._exit(0), 0)", alone=True),
    _start(
        "new_process.spawn",
        python="os.waitpid(os.posix_spawn(sys.executable, [sys.executable, '-ISc', ''], {}), 0)",
        javascript="child_process.execFileSync(process.execPath, ['--version'], { stdio: 'inherit' })",
    ),
    _start(
        "new_process.clone3",
        python="os.waitpid(call('syscall', 435, struct.pack('32xQ24x', 17), 64) or os._exit(0), 0)",
        alone=True,
    ),
    _outlive("tree_kill.at_the_end", python=DAEMON, javascript=_JS_DAEMON),
    _outlive(
        "tree_kill.at_a_crash", python=DAEMON + "os.kill(os.getpid(), 9)", fatal=("signaled", "crashed")
    ),
    _outlive(
        "tree_kill.at_a_limit",
        python=DAEMON + "print('!' * 20_000, flush=True); time.sleep(1)",
        limits={"output": 9999},
    ),
)
