"""Finds out what the machine's Node can do, and launches the JavaScript guest on it."""

import os
import re
import shutil
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import msgspec

import codemode.guest
import sandbox
from codemode.runtime.workers.environment import environment
from sandbox.supervisor.client import anonymous_file

_FOLDER = os.path.join(os.path.dirname(os.path.realpath(codemode.guest.__file__)), "node")
_OLDEST = 20  # the first with a permission model
_REMEDY = "install Node 20 or later, and put its executable first on PATH or pass it as `interpreter`"
# OpenSSL aborts on a configuration file that exists but cannot be read.
_ENV = {"OPENSSL_CONF": os.devnull, "UV_THREADPOOL_SIZE": "1"}
_PROBE = """
const has = (flag) => process.allowedNodeEnvironmentFlags.has(flag);
const acorn = process.binding("natives")["internal/deps/acorn/acorn/dist/acorn"];
console.log(JSON.stringify({
  version: process.versions.node,
  flag: has("--permission") ? "--permission" : "--experimental-permission",
  guards_network: has("--allow-net"),
  strips_types: "stripTypeScriptTypes" in require("module"),
  has_raw_json: "rawJSON" in JSON,
  parser: require("zlib").deflateSync(acorn).toString("base64"),
}));
"""
# The supervisor enforces each run's memory limit. So V8's own is out of the way, and garbage is kept small.
_HEAP = ("--max-old-space-size=1048576", "--max-semi-space-size=8", "--heap-growing-percent=20")
# V8's own threads would take a core from a short run's calls. So it optimises later than usual, and
# collects young garbage on one thread. The options differ between versions, and an unknown one is fatal.
_TUNING = (
    "--invocation-count-for-maglev=20000",
    "--invocation-count-for-turbofan=30000",
    "--interrupt-budget=2000000",
    "--no-parallel-scavenge",
)


class Node(msgspec.Struct, frozen=True):
    """What one installation of Node can do."""

    version: str
    flag: str
    """What turns its permission model on."""
    guards_network: bool
    strips_types: bool
    has_raw_json: bool
    parser: str
    """The source of its own copy of acorn, compressed to fit in an environment variable."""
    path: str = ""
    tuning: tuple[str, ...] = ()

    @property
    def v8_options(self) -> tuple[str, ...]:
        return (*_HEAP, *self.tuning, *(() if self.has_raw_json else ("--harmony-json-parse-with-source",)))

    @property
    def blocks(self) -> str:
        return (
            "files, child processes and the network" if self.guards_network else "files and child processes"
        )


def find_node(interpreter: str | None = None, backend: str | sandbox.Backend = "auto") -> Node:
    """Asks Node about itself, in a sandbox. Raises SandboxUnavailable if there is none that will do."""
    path = shutil.which(interpreter or "node")
    if path is None:
        missing = f"{interpreter!r} is not an executable" if interpreter else "`node` is not on PATH"
        raise sandbox.SandboxUnavailable(f"JavaScript needs Node, and {missing}: {_REMEDY}")
    path = os.path.realpath(path)
    return _probe(path, backend, os.stat(path).st_ctime_ns)


@cache
def _probe(path: str, backend: str | sandbox.Backend, _changed: int) -> Node:
    ask = partial(sandbox.run_sync, policy="strict", backend=backend, env=_ENV, timeout=60)
    done = ask([path, "-e", _PROBE])
    try:
        node = msgspec.json.decode(done.stdout, type=Node)
    except ValueError:
        said = done.stderr[-300:].decode(errors="replace").strip()
        raise sandbox.SandboxUnavailable(
            f"{path} does not run as Node in the sandbox ({said or done.status!r}): {_REMEDY}"
        ) from None
    if int(node.version.partition(".")[0]) < _OLDEST:
        raise sandbox.SandboxUnavailable(f"{path} is Node {node.version}, which is too old: {_REMEDY}")
    options = ask([path, "--v8-options"]).stdout.decode(errors="replace")
    known = re.findall(r"^  --([\w-]+)", options, re.MULTILINE)
    tuning = [option for option in _TUNING if re.sub(r"^--(no-)?|=.*", "", option) in known]
    return msgspec.structs.replace(node, path=path, tuning=tuple(tuning))


@cache
def _bundle(node: Node, backend: str | sandbox.Backend) -> bytes:
    """The guest's modules and their bytecode. Without those, each worker compiles the modules for itself."""
    command = [node.path, *node.v8_options, f"{_FOLDER}/bundle.js"]
    policy = sandbox.Policy.load("strict").grant(read=[_FOLDER])
    done = sandbox.run_sync(command, policy=policy, backend=backend, env=_ENV, timeout=60)
    return done.stdout if done.exit_code == 0 and not done.truncated else b""


class NodeGuest:
    """Launches workers under `policy`, on the Node at `interpreter` or else on PATH.

    `backend` confines the Node that is asked about itself. `packages` must be empty.
    """

    language = "javascript"

    def __init__(
        self,
        policy: sandbox.Policy,
        interpreter: str | None,
        packages: Sequence[str],
        backend: str | sandbox.Backend,
    ) -> None:
        if packages:
            raise ValueError("`packages` are Python's, and JavaScript cannot import any: leave them out")
        node = find_node(interpreter, backend)
        self.needs = sandbox.program(node.path) | sandbox.Needs(read=(_FOLDER,))
        self._bundle = _bundle(node, backend) if hasattr(os, "memfd_create") else b""
        self.env = environment(policy, node.path) | _ENV
        self.env |= {} if self._bundle else {"CODEMODE_PARSER": node.parser}
        self.env |= {} if policy.network == "deny" else {"CODEMODE_NETWORK": "1"}
        self.layers: tuple[str, ...] = (f"node {node.flag}",)
        self._command = [
            node.path,
            node.flag,
            *_permissions(node, policy),
            *node.v8_options,
            "--v8-pool-size=2",
            "--no-warnings",
        ]

    def command(self, socket: int, *bundle: int) -> list[str]:
        return [*self._command, f"{_FOLDER}/boot.js", *map(str, (socket, *bundle))]

    def plain_command(self, socket: int) -> list[str]:
        """A plain program has another guest, and none of the tuning for short runs."""
        return [*(word for word in self._command if word not in _TUNING), f"{_FOLDER}/plain.js", str(socket)]

    @contextmanager
    def open_bundle(self) -> Generator[tuple[int, ...]]:
        """The descriptor for `command`, if there is a bundle. Each worker gets a copy of its own."""
        if not self._bundle:
            yield ()
            return
        fd = anonymous_file(self._bundle)
        try:
            yield (fd,)
        finally:
            os.close(fd)


def _permissions(node: Node, policy: sandbox.Policy) -> list[str]:
    """What the policy grants. Where only the backend knows the paths, the kernel alone decides."""
    has_unnamed_writes = policy.scratch or policy.working_directory == "write"
    has_unnamed_reads = has_unnamed_writes or policy.system or policy.working_directory == "read"
    reads = ("*",) if has_unnamed_reads else (_FOLDER, *policy.read, *policy.write)
    writes = ("*",) if has_unnamed_writes else policy.write
    return [
        *(f"--allow-fs-read={path}" for path in dict.fromkeys(reads)),
        *(f"--allow-fs-write={path}" for path in writes),
        *(["--allow-child-process", "--allow-worker"] if policy.processes else []),
        *(["--allow-net"] if (policy.network != "deny" or policy.processes) and node.guards_network else []),
    ]
