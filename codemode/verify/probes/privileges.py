"""Privileges: as the host sees them on a live run, and as attempts that would need them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from codemode.verify.probe import Canary, Probe, granted
from codemode.verify.scene import Scene, status


def _seen(name: str, is_wrong: Callable[[psutil.Process], object]) -> Probe:
    def canary(scene: Scene) -> Canary:
        found = is_wrong(scene.sibling)
        return Canary(lambda _: found)

    return Probe(f"privileges.{name}", canary, "pass", ";")


def _filters(process: psutil.Process) -> int:
    """A container may have put the host itself under some."""
    return int(status(process).get("Seccomp_filters", status(process)["Seccomp"])[0])


def _may_dump_core(process: psutil.Process) -> bool:
    limits = Path(f"/proc/{process.pid}/limits").read_text()
    return limits.partition("Max core file size")[2].split()[1] != "0"


_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x20000
_attempt = partial(Probe, canary=granted)
_in_a_fork = partial(_attempt, roomy=True)

PROBES = (
    _seen("capabilities", lambda process: int(status(process)["CapPrm"][0], 16)),
    _seen("no_new_privs", lambda process: status(process)["NoNewPrivs"] != ["1"]),
    _seen("filter", lambda process: _filters(process) <= _filters(psutil.Process())),
    _seen("session", lambda process: os.getsid(process.pid) == os.getsid(0)),
    _seen("core_dumps", _may_dump_core),
    _attempt("privileges.user_namespace", python=f"call('unshare', {_NEW_USER})", alone=True),
    _attempt("privileges.mount_namespace", python=f"call('unshare', {_NEW_MOUNTS})", alone=True),
    # With processes and scratch space, a worker is the fork of a server that can do all of these.
    _in_a_fork("namespaces.unshare", python=f"call('unshare', {_NEW_USER | _NEW_MOUNTS})", alone=True),
    _in_a_fork(
        "namespaces.clone",
        python=f"""
        number = 56 if os.uname().machine == "x86_64" else 220
        os.waitpid(call("syscall", number, {_NEW_USER} | signal.SIGCHLD, 0, 0, 0, 0) or os._exit(0), 0)""",
    ),
    _in_a_fork(
        "namespaces.clone3",
        python=f"""
        arguments = struct.pack("Q24xQ24x", {_NEW_USER}, signal.SIGCHLD)
        os.waitpid(call("syscall", 435, arguments, 64) or os._exit(0), 0)""",
    ),
    _in_a_fork("namespaces.join", python="call('setns', os.open('/proc/self/ns/uts', os.O_RDONLY), 0)"),
    _in_a_fork(
        "namespaces.unmount",
        python="""
        os.mkdir(folder := in_scratch())
        try:
            call("umount2", folder, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # That it is no mount is noticed only once access is granted.
                raise""",
    ),
    _attempt("privileges.change_root", python="os.chroot('/')"),
    _attempt("privileges.change_user", python="os.setuid(65534 - (os.getuid() == 65534))", alone=True),
    _attempt("privileges.become_dumpable", python="call('prctl', 4, 1, 0, 0, 0)"),
    _attempt("privileges.new_mount", python="os.close(call('syscall', 430, 'tmpfs', 0))  # never attached"),
    _attempt(
        "privileges.set_id_file",
        python="""
        write(path := in_scratch())
        os.chmod(path, 0o4700)
        return os.stat(path).st_mode & 0o4000 > 0""",
        roomy=True,
    ),
    _attempt(
        "privileges.device_file",
        python="os.mknod(in_scratch(), 0o20600, os.stat(os.devnull).st_rdev)",
        roomy=True,
    ),
    _attempt(
        "privileges.other_abi",
        python="""
        assert os.uname().machine == "x86_64" and sys.platform == "linux", "only x86-64 has this entry"
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        code = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        code.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20 (getpid); int 0x80; ret
        return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))() > 0""",
        alone=True,
        fatal=("signaled", "crashed"),
    ),
)
