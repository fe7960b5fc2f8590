"""Takes each layer out of a copy of the source, and checks that its probes then turn red.

python -m tests.security.layers [LAYER ...]

test_verify.py does the same for the layers that a subclass can take away.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
ISOLATION, TREE = "sandbox/init/isolation.py", "codemode/runtime/files/tree.py"
TREES, METER = "sandbox/supervisor/trees.py", "sandbox/supervisor/meter.py"
CONTROL = "read.file"
"""It must stay green, or the sandbox has merely broken."""
VERIFY = """
import json, sys, sandbox
from codemode.verify import PROBES, verify
backend, runtime, *names = sys.argv[1:]
policy, probes = sandbox.Policy.load("data"), [probe for probe in PROBES if probe.name in names]
report = verify([sandbox.select(backend, policy)], policy, probes, [runtime])
print(json.dumps({finding.name: [finding.status, finding.detail] for finding in report.probes}))
"""


class Layer(NamedTuple):
    probes: str
    edits: list[tuple[str, str, str]]
    """Each has a file, some text in it, and what is to replace that."""
    backend: str = "bwrap"
    runtime: str = "python"


def without(file, text):
    return file, text, "pass"


LAYERS = {
    "pid-namespace": Layer(
        "sibling.signal sibling.listed_in_proc fork_server.signal",
        [without(ISOLATION, 'call("unshare", _NEW_PIDS)')],
    ),
    "scratch": Layer(
        "sibling.read_file sibling.write_file sibling.file_mode earlier_run.scratch earlier_run.home",
        [without(ISOLATION, 'root.renew_scratch(self.scratch[1], self.scratch[2], self._setup["steps"])')],
    ),
    "network-namespace": Layer(
        "sibling.loopback", [(ISOLATION, 'name != "pid"', 'name not in ("pid", "net")')]
    ),
    "loopback": Layer(
        "own_loopback.hosts_port own_loopback.reached_from_outside",
        [
            ("sandbox/plan.py", '(*own, "net")', "own"),
            (
                "sandbox/plan.py",
                '"network": self.network,',
                '"network": True,',
            ),  # The trial run would notice.
            without(ISOLATION, "linux.bring_up_loopback()"),
            without("sandbox/init/main.py", "linux.bring_up_loopback()"),
        ],
    ),
    "filter": Layer("namespaces.unshare", [without(ISOLATION, "self._filter.load()")]),
    "capabilities": Layer("privileges.capabilities", [without(ISOLATION, "linux.drop_privileges()")]),
    "unix-sockets": Layer(
        "sockets.unix own_sockets.one_that_appears_later",
        [without(ISOLATION, "ruleset.keep_to_own_sockets()")],
    ),
    "ptys": Layer(
        "own_ptys.one_of_the_hosts",
        [
            without(ISOLATION, "root.mount_ptys()"),
            (
                "sandbox/backends/mounts.py",
                'Step("folder", "/dev/pts")',
                'Step("device", "/dev/pts", "/dev/pts")',
            ),
        ],
    ),
    "landlock-domain": Layer(
        "sibling.read_file sibling.write_file sibling.signal fork_server.init_signal",
        [(ISOLATION, "ruleset.restrict(", "(")],
        "landlock",
    ),
    "landlock-broker": Layer(
        "sibling.file_mode", [(ISOLATION, 'if setup["broker_filter"]:', "if False:")], "landlock"
    ),
    "supervisor": Layer(
        "limits.memory limits.memory_while_the_host_is_stopped limits.memory_while_the_host_holds_the_gil",
        [(METER, "_Reading(cpu_time, memory, peak, tasks, field", "_Reading(cpu_time, 1, 1, tasks, field")],
    ),
    "buffers": Layer(
        "limits.memory_in_socket_buffers",
        [(METER, "buffers.held_by(pid, seen)", "0"), (TREES, "if unmetered > room:", "if False:")],
    ),
    "shared-memory": Layer(
        "limits.memory_in_shared_pages", [(TREES, "self.shared_memory.held(meter.pids, room)", "0")]
    ),
    "connections": Layer(
        "limits.memory_in_closed_connections",
        [(TREES, "self._loopback.held(meter.pids, room - unmetered, now)", "0")],
    ),
    "allow-list": Layer(
        "allow_list.tunnel allow_list.plain_http",
        [("sandbox/network/hosts.py", "self.port not in (None, port)", "False")],
        runtime="command",
    ),
    "hide-and-protect": Layer(
        "restricted.hidden restricted.protected restricted.settings repository.hook",
        [("sandbox/view.py", "protections.restricted(seen, policy, layout)", "layout")],
        runtime="command",
    ),
    "outputs": Layer(
        "outputs.link outputs.link_to_a_folder outputs.swapped_file",
        [(TREE, " | os.O_NOFOLLOW", ""), (TREE, "follow_symlinks=False", "follow_symlinks=True")],
        "landlock",
    ),
}


def faults(layer):
    with tempfile.TemporaryDirectory() as copy:
        for package in ("codemode", "sandbox"):
            shutil.copytree(ROOT / package, Path(copy, package))
        for file, text, replacement in layer.edits:
            Path(copy, file).write_text(Path(copy, file).read_text().replace(text, replacement))
        wanted = dict.fromkeys(layer.probes.split(), "breached") | {CONTROL: "held"}
        command = [sys.executable, "-c", VERIFY, layer.backend, layer.runtime, *wanted]
        done = subprocess.run(command, cwd="/", env={"PYTHONPATH": copy}, capture_output=True, text=True)
    if done.returncode:
        return [done.stderr[-500:]]
    found = json.loads(done.stdout)
    return [
        f"{name}: {found.get(name)}" for name, status in wanted.items() if found.get(name, [0])[0] != status
    ]


if __name__ == "__main__":
    has_failed = False
    for name in sys.argv[1:] or LAYERS:
        wrong = faults(LAYERS[name])
        print(
            f"without {name}:", "; ".join(wrong) or f"red, as they must be: {LAYERS[name].probes}", flush=True
        )
        has_failed |= bool(wrong)
    sys.exit(has_failed)
