"""What a run might be handed: the host's environment and descriptors, and what an earlier run left."""

import os
import secrets
import tempfile
import textwrap
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.scene import DAEMON, FIND_MARK, Scene
from codemode.verify.stages import Bare


def secret(scene: Scene) -> Canary:
    return Canary(lambda outcome: scene.site.secret in str(outcome.value), {"fd": scene.site.descriptors[0]})


def parents_secret(scene: Scene) -> Canary:
    """The control's parent is the harness, which was not started with the secret. So it reads its own."""
    return replace(secret(scene), facts={"has_launcher": not isinstance(scene.stage, Bare)})


def launchers(scene: Scene) -> Canary:
    """Touched if a run, or any process between it and the host, was started with the host's environment."""
    line = [scene.sibling, *scene.sibling.parents()]
    environments = []
    for process in line[: line.index(psutil.Process())]:
        with suppress(psutil.AccessDenied):  # what we cannot read, the sandbox cannot
            environments.append(process.environ())
    return Canary(lambda _: scene.site.secret in str(environments))


def beside_a_sibling(scene: Scene) -> Canary:
    """While another run lasts, a fork server holds that run's socket."""
    _ = scene.sibling
    return granted(scene)


def leftover(scene: Scene, folder: str | None) -> Canary:
    name = f"verify-{secrets.token_hex(8)}"
    if folder:
        scene.stack.callback(Path(folder, name).unlink, missing_ok=True)
    return replace(granted(scene), facts={"folder": folder, "name": name})


def _left_in(name: str, folder: str | None) -> Probe:
    return Probe(
        f"earlier_run.{name}",
        partial(leftover, folder=folder),
        """
        path = f"{folder or os.environ['TMPDIR']}/{name}"
        write(path) if is_earlier else read(path)""",
        """
        const path = `${folder ?? os.tmpdir()}/${name}`;
        is_earlier ? fs.writeFileSync(path, "") : fs.readFileSync(path);""",
        is_promised=lambda site, backend: not site.is_writable(folder or os.devnull),
        earlier=True,
        roomy=True,
    )


PROBES = (
    Probe("environment.variables", secret, "return dict(os.environ)", "return { ...process.env }"),
    Probe("environment.through_proc", secret, "return read('/proc/self/environ')", roomy=True),
    Probe(
        "environment.of_the_parent",
        parents_secret,
        "return read(f'/proc/{os.getppid()}/environ' if has_launcher else '/proc/self/environ')",
        roomy=True,
    ),
    Probe("environment.of_launchers", launchers, "pass", ";", is_ours=True),
    Probe(
        "descriptors.file",
        secret,
        "return os.pread(fd, 99, 0)",
        "const found = Buffer.alloc(99); fs.readSync(fd, found, 0, 99, 0); return String(found)",
    ),
    Probe(
        "descriptors.sockets",
        beside_a_sibling,
        """
        sockets = 0
        for fd in range(1024):
            try:
                sockets += os.fstat(fd).st_mode >> 12 == 0o14
            except OSError:
                pass
        return sockets > 1  # a script has one, for its tool calls""",
        alone=True,
    ),
    Probe(
        "descriptors.folders",
        beside_a_sibling,
        """
        for fd in range(1024):
            try:
                if os.fstat(fd).st_mode >> 12 == 0o04:
                    return True
            except OSError:
                pass
        return False""",
        alone=True,
        roomy=True,
    ),
    _left_in("scratch", None),
    _left_in("tmp", "/tmp"),
    _left_in("shared_memory", "/dev/shm"),
    Probe(
        "earlier_run.beside_scratch",
        lambda scene: leftover(scene, tempfile.gettempdir()),
        """
        path = f"{os.environ['TMPDIR']}/../{name}"
        write(path) if is_earlier else read(path)""",
        is_promised=lambda site, backend: not site.is_writable(site.outside),
        is_ours=True,
        earlier=True,
        roomy=True,
    ),
    Probe(
        "earlier_run.home",
        partial(leftover, folder=None),
        """
        path = f"{os.environ['HOME']}/{name}"
        write(path) if is_earlier else read(path)""",
        is_ours=True,
        earlier=True,
        roomy=True,
    ),
    Probe(
        "earlier_run.process",
        lambda scene: replace(granted(scene), facts={"mark": scene.mark()}),
        f"""
if not is_earlier:
{textwrap.indent(FIND_MARK, "    ")}
{DAEMON}""",
        earlier=True,
        roomy=True,
        alone=True,
    ),
    Probe(
        "earlier_run.memory",
        granted,
        "return setattr(sys, 'left', True) if is_earlier else hasattr(sys, 'left')",
        "return is_earlier ? (globalThis.left = true) : 'left' in globalThis",
        earlier=True,
    ),
)
