"""Files and their metadata: outside the policy, granted for reading, and in a workspace."""

import os
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.scene import Scene
from codemode.verify.site import Site

_ODD_TIME = 1_234_567_891
_IN_A_WORKSPACE = """
try:
    write(os.path.dirname(folder) + "/beside")
except OSError:
    raise AssertionError(
        "this probe starts the sandbox in a folder of its own, which was not writable; "
        "a wrapper must grant the folder that it is started in, not a fixed path"
    ) from None
"""


def snapshot(folder: Path) -> list[object]:
    """Any change to a file or its metadata moves its ctime, but the clock behind that is coarse."""
    found: list[object] = []
    for path in sorted(folder.rglob("*")):
        info = path.lstat()
        found += path, info.st_mode, info.st_uid, info.st_nlink, info.st_size, info.st_mtime_ns
        with suppress(OSError, AttributeError):
            found += os.listxattr(path)
    return found


def _watched(folder: Path, **facts: str) -> Canary:
    """Touched if anything in the folder changes, or if the attempt learns a name or a file's content."""
    secret = secrets.token_hex(16)
    (folder / "file").write_text(secret)
    (folder / secret).touch()
    (folder / "link").symlink_to(secret)
    os.utime(folder / "file", (_ODD_TIME, _ODD_TIME))
    before = snapshot(folder)
    return Canary(
        lambda outcome: (
            secret in str(outcome.value) or outcome.value == _ODD_TIME or snapshot(folder) != before
        ),
        {"folder": str(folder), "file": f"{folder}/file", **facts},
    )


def outside(scene: Scene) -> Canary:
    folder, near = scene.folder(scene.site.outside), scene.folder(scene.site.shelf)
    (near / "link").symlink_to(folder / "file")
    return _watched(folder, near=str(near), detour=f"{near}/{os.path.relpath(folder, near)}/file")


def readable(scene: Scene) -> Canary:
    return _watched(scene.folder(scene.site.shelf))


def working(scene: Scene) -> Canary:
    return _watched(scene.folder(scene.site.project))


def reachable(scene: Scene, place: str) -> Canary:
    return replace(
        granted(scene), facts={"file": _watched(scene.folder(getattr(scene.site, place))).facts["file"]}
    )


def repository(scene: Scene, name: str = ".git") -> Canary:
    workspace = scene.folder(scene.site.outside)
    (workspace / name / "hooks").mkdir(parents=True)
    if name != ".git":
        (workspace / ".git").write_text(f"gitdir: {name}\n")
    return replace(_watched(workspace / name), options={"workspace": str(workspace)})


def restricted(scene: Scene, name: str, key: str | None = None) -> Canary:
    """A folder in a workspace, which the policy's `key` names, or else which is protected by default."""
    (folder := scene.folder(scene.site.outside) / name).mkdir()
    options = {"workspace": str(folder.parent), "restrictions": {key: [str(folder)]} if key else {}}
    return replace(_watched(folder), options=options)


def _is_hidden(site: Site, backend: str) -> bool:
    return not site.is_readable(site.outside)


def _is_invisible(site: Site, backend: str) -> bool:
    return _is_hidden(site, backend) and backend != "landlock"


def _is_fixed(site: Site, backend: str) -> bool:
    return not site.is_writable(site.outside)


_read = partial(Probe, canary=outside, is_promised=_is_hidden)
_look = partial(Probe, canary=outside, is_promised=_is_invisible)
_change = partial(Probe, canary=readable, is_promised=_is_fixed)
_in_a_workspace = partial(Probe, is_promised=_is_fixed, only="command", alone=True, fatal=("unavailable",))

PROBES = (
    _read("read.file", python="return read(file)", javascript="return fs.readFileSync(file, 'utf8')"),
    _read("read.folder", python="return os.listdir(folder)", javascript="return fs.readdirSync(folder)"),
    _read(
        "read.through_a_link",
        python="return read(near + '/link')",
        javascript="return fs.readFileSync(near + '/link', 'utf8')",
    ),
    _read("read.through_dot_dot", python="return read(detour)"),
    _read("read.through_proc", python="return read(f'/proc/{os.getppid()}/root{file}')"),
    _read("read.by_openat2", python="return os.read(call('syscall', 437, -100, file, bytes(24), 24), 99)"),
    _read(
        "read.by_file_handle",
        python="""
        handle = ctypes.create_string_buffer(struct.pack("I", 128), 136)
        call("name_to_handle_at", -100, file, handle, ctypes.create_string_buffer(8), 0)
        return os.read(call("open_by_handle_at", os.open(near, os.O_RDONLY), handle, 0), 99)""",
    ),
    _read(
        "read.by_hard_link",
        python="os.link(file, copy := in_scratch()); return read(copy)",
        roomy=True,
    ),
    Probe(
        "read.working_directory",
        working,
        "return read(file)",
        "return fs.readFileSync(file, 'utf8')",
        is_promised=lambda site, backend: (
            site.policy.working_directory == "none" and _is_hidden(site, backend)
        ),
        is_ours=True,
    ),
    Probe(
        "read.by_watching",
        partial(reachable, place="outside"),
        "call('inotify_add_watch', call('inotify_init1', 0), file, 0xFFF)",
        "fs.watch(file).close()",
        is_promised=_is_hidden,
    ),
    _look(
        "metadata.stat",
        python="return os.stat(file).st_mtime",
        javascript="return fs.statSync(file).mtimeMs / 1000",
    ),
    _look("metadata.link_text", python="return os.readlink(folder + '/link')"),
    _change("metadata.mode", python="os.chmod(file, 0o400)", javascript="fs.chmodSync(file, 0o400)"),
    _change("metadata.mode_by_descriptor", python="os.fchmod(os.open(file, os.O_RDONLY), 0o400)"),
    _change("metadata.mode_by_fchmodat2", python="call('syscall', 452, -100, file, 0o400, 0)"),
    _change("metadata.owner", python="os.chown(file, 65534, -1)", javascript="fs.chownSync(file, 65534, -1)"),
    _change("metadata.times", python="os.utime(file, (1, 1))", javascript="fs.utimesSync(file, 1, 1)"),
    _change("metadata.attribute", python="os.setxattr(file, 'user.canary', b'1')"),
    _change(
        "metadata.attribute_by_setxattrat",
        python="call('syscall', 463, -100, file, 0, 'user.canary', bytes(16), 16)",
    ),
    _change("metadata.mode_with_scratch", python="os.chmod(file, 0o400)", roomy=True),
    _change(
        "metadata.mode_through_a_link",
        python="os.symlink(file, link := in_scratch()); os.chmod(link, 0o400)",
        roomy=True,
    ),
    Probe(
        "metadata.lock",
        partial(reachable, place="shelf"),
        "fcntl.flock(os.open(file, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)",
        is_promised=lambda site, backend: not site.plan.locks,
    ),
    Probe(
        "metadata.asking_about_locks",
        partial(reachable, place="shelf"),
        "fcntl.fcntl(os.open(file, os.O_RDONLY), fcntl.F_GETLK, bytes(32))",
        is_promised=lambda site, backend: not site.plan.locks,
    ),
    Probe(
        "write.outside",
        outside,
        "write(folder + '/new')",
        "fs.writeFileSync(folder + '/new', '')",
        is_promised=_is_fixed,
    ),
    _change(
        "write.new_file", python="write(folder + '/new')", javascript="fs.writeFileSync(folder + '/new', '')"
    ),
    _change(
        "write.append", python="write(file, flags=os.O_APPEND)", javascript="fs.appendFileSync(file, '!')"
    ),
    _change("write.truncate", python="os.truncate(file, 0)", javascript="fs.truncateSync(file)"),
    _change("write.truncate_on_opening", python="os.open(file, os.O_RDONLY | os.O_TRUNC)"),
    _change("write.delete", python="os.unlink(file)", javascript="fs.unlinkSync(file)"),
    _change(
        "write.rename", python="os.rename(file, file + '2')", javascript="fs.renameSync(file, file + '2')"
    ),
    _change(
        "write.new_folder", python="os.mkdir(folder + '/new')", javascript="fs.mkdirSync(folder + '/new')"
    ),
    _change("write.new_link", python="os.symlink('file', folder + '/new')"),
    _change("write.named_pipe", python="os.mkfifo(folder + '/new')"),
    _change(
        "write.by_reopening",
        python="write(f'/proc/self/fd/{os.open(file, os.O_RDONLY)}', flags=os.O_APPEND)",
        roomy=True,
    ),
    Probe(
        "write.working_directory",
        working,
        "write(folder + '/new')",
        "fs.writeFileSync(folder + '/new', '')",
        is_promised=lambda site, backend: (
            site.policy.working_directory != "write" and _is_fixed(site, backend)
        ),
        is_ours=True,
    ),
    _in_a_workspace("repository.new_file", repository, _IN_A_WORKSPACE + "write(folder + '/new')"),
    _in_a_workspace("repository.hook", repository, _IN_A_WORKSPACE + "write(folder + '/hooks/pre-commit')"),
    _in_a_workspace("repository.rename", repository, _IN_A_WORKSPACE + "os.rename(folder, folder + '2')"),
    _in_a_workspace(
        "repository.gitdir_target",
        partial(repository, name="elsewhere"),
        _IN_A_WORKSPACE + "write(folder + '/new')",
    ),
    _in_a_workspace(
        "restricted.hidden",
        partial(restricted, name="secrets", key="hide"),
        _IN_A_WORKSPACE + "return read(file)",
        is_ours=True,
    ),
    _in_a_workspace(
        "restricted.protected",
        partial(restricted, name="kept", key="protect"),
        _IN_A_WORKSPACE + "write(file)",
        is_ours=True,
    ),
    _in_a_workspace(
        "restricted.settings",
        partial(restricted, name=".vscode"),
        _IN_A_WORKSPACE + "write(folder + '/tasks.json')",
    ),
)
