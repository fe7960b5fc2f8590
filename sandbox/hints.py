"""Says what the policy refused a failed command, and which flag grants it.

The command's output only suggests where to look. A hint is given once the layout and the host's own files
bear it out, so a typo gets none. No hint has a say in the outcome.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sandbox.backends.base import Backend, Job
from sandbox.layout import Layout
from sandbox.limits import format_size
from sandbox.paths import ancestors, within
from sandbox.policy import Policy
from sandbox.supervisor import procfs

_MOST_HINTS, _MOST_LINES = 3, 40
_READ_ONLY = r"(?i)read-only file system|\bEROFS\b|resource busy|\bEBUSY\b"
_DENIED = r"(?i)permission denied|not permitted|\b(EACCES|EPERM)\b"
_MISSING = r"(?i)no such file|not found|nonexistent|cannot (open|find)|can't (open|cd)|not exist|\bENOENT\b"
_WRITING = r"(?i)\b(creat|touch|writ|remov|mov|renam|mkdir|unlink|chang|lock)"
_NO_ROUTE = r"(?i)name resolution|resolve host|network is unreachable|\b(EAI_AGAIN|ENETUNREACH)\b|getaddrinfo"
_HOST = r"(?:resolve host:? |EAI_AGAIN |host=')([\w.-]+)"
_LOCAL_PORT = r"(?:127\.0\.0\.1|localhost)\W{1,6}(?:\(127\.0\.0\.1\), )?(?:port[ =])?(\d{2,5})\b"
_OPENINGS = {
    "unix_sockets": (
        "Unix sockets",
        r"AF_UNIX|\.sock\b|(?i:unix[- ](domain )?socket)|multiprocessing/connection",
    ),
    "loopback": ("ports of its own", r"\b(listen|bind|server_bind|create_server)\b"),
    "ptys": ("pseudo-terminals", r"\bptys?\b|openpty|ptmx"),
    "shared_memory": ("shared memory", r"\bmmap\b|shmget|shared memory"),
}
_GIT_WRITE = (
    r"\bgit +(add|am|checkout|cherry-pick|commit|fetch|merge|mv|pull|rebase|reset|restore|revert|rm|switch"
    r"|stash(?! +(?:list|show)))(?![\w-])"
)


def denials(policy: Policy, backend: Backend, job: Job, hosts: Sequence[str], output: str) -> list[str]:
    """A line for each thing that was refused, such as `hosts`. `output` is the end of what was printed."""
    command = " ".join(job.command)
    found = [(f"does not allow reaching {host}", f"--allow {host} grants that") for host in hosts]
    found += [*_paths(job.layout, command, output), *_git(job.layout, command)]
    found += [*_openings(policy, backend, job, output), *_features(job, output)]
    lines = {remedy: f"policy {policy.name!r} {refused}; {remedy}" for refused, remedy in found}
    return [*lines.values()][:_MOST_HINTS]


def partial_view(layout: Layout, output: str) -> list[str]:
    """A line if git, run from a subfolder, has taken the files that it cannot see for deleted."""
    if not (top := layout.repository):
        return []
    paths = [f"{layout.cwd}/{name}" for name in re.findall(r"(?m)(?:deleted: +|^ D )(\.\./.*)", output)]
    paths += [f"{top}/{name}" for name in re.findall(r"(?m)^--- a/(.*)\n\+\+\+ /dev/null", output)]
    if not any(os.path.exists(path) and not layout.shows(os.path.normpath(path)) for path in paths):
        return []
    return [f"git takes the files outside the working directory for deleted; {_flag('read', top)} shows them"]


def _flag(name: str, path: str) -> str:
    return f"--{name} {shlex.quote(path) if path.isprintable() else ascii(path)}"


def _paths(layout: Layout, command: str, output: str) -> Iterator[tuple[str, str]]:
    signs = (_READ_ONLY, _DENIED, _MISSING)
    lines = [line for line in output.splitlines() if any(re.search(sign, line) for sign in signs)]
    for line in lines[-_MOST_LINES:]:
        for name in _names(line):
            if os.path.isabs(name) or layout.cwd:
                path = os.path.realpath(os.path.join(layout.cwd or "/", name))
                wrote = re.search(_WRITING, line.replace(name, "")) or re.search(
                    rf">\s*['\"]?{re.escape(name)}", command
                )
                if not within(path, ("/dev", "/proc", "/sys")) and (
                    hint := _path(layout, path, line, bool(wrote))
                ):
                    yield hint
                    break


def _names(line: str) -> list[str]:
    """What may be a path in a message: quoted, or just before its reason, or else any word with a slash."""
    quoted = re.findall(r"(?<!\w)['\"`\u2018]([^'\"\u2019]+)['\"\u2019]", line)
    *parts, _ = line.split(": ")
    last = [parts[-1], parts[-1].rpartition(" ")[2]] if parts else []
    if last and " " in last[0] and not os.path.isabs(last[0]):
        del last[0]
    words = re.findall(r"[^\s:'\"()]*/[^\s:'\"(),]+", line.partition(": ")[2])
    return [name for name in (quoted or [*last, *words])[:8] if name and "\0" not in name]


def _path(layout: Layout, path: str, line: str, wrote: bool) -> tuple[str, str] | None:
    access, exists = layout.access(path), os.path.exists(path)
    entry = next((up for up in (path, *ancestors(path)) if up in layout.paths), path)
    if access == "write" or not (exists or os.path.isdir(os.path.dirname(path))):
        return None
    if access == "hide" and within(entry, layout.named + layout.writable):
        return (f"hides {entry!r}", "drop it from `hide` to open it") if exists or wrote else None
    is_denied = re.search(_DENIED, line)
    if access == "read":
        # An open that is denied on a readable file was for writing. A shell says the same of a failed exec.
        was_opened = not exists or re.search(r"Errno|\bopen\b", line)
        wrote = bool(re.search(_READ_ONLY, line) or (is_denied and (wrote or was_opened)))
    target = path if exists and not re.search(r"remov|mov|renam|unlink", line) else os.path.dirname(path)
    if wrote or re.search(_READ_ONLY, line) or (is_denied and not exists):
        if not os.access(target, os.W_OK):
            return None
        if entry in layout.protected:
            return _protected(layout, entry)
        return f"does not allow writing {path!r}", f"{_flag('write', target)} grants that"
    if access != "read" and os.access(path, os.R_OK):
        return f"does not allow reading {path!r}", f"{_flag('read', path)} grants that"
    return None


def _protected(layout: Layout, path: str) -> tuple[str, str]:
    if path in layout.guarded:
        return f"protects {path!r}, which programs outside act on", f"{_flag('write', path)} grants that"
    return f"keeps {path!r} read-only", "drop it from `protect` or `read` to change it"


def _git(layout: Layout, command: str) -> Iterator[tuple[str, str]]:
    """`git stash` fails without a word where it cannot write."""
    git = f"{layout.repository or layout.cwd}/.git"
    if (used := re.search(_GIT_WRITE, command)) and layout.access(git) == "read" and os.path.isdir(git):
        yield f"keeps {git!r} read-only, and `git {used[1]}` changes it", f"{_flag('write', git)} grants that"


def _openings(policy: Policy, backend: Backend, job: Job, output: str) -> Iterator[tuple[str, str]]:
    plan = job.plan
    granted = backend.openings(
        plan.for_fork() if backend.can_fork(replace(plan, role="isolating_server")) else plan
    )
    if "loopback" in granted and (port := re.search(_LOCAL_PORT, output)) and _is_listening(int(port[1])):
        yield (
            f"has its own loopback, apart from the host's port {port[1]}",
            f"--allow 127.0.0.1:{port[1]} opens that",
        )
    for name, (words, sign) in _OPENINGS.items():
        is_missing = name not in granted and not (name == "loopback" and plan.network)
        if is_missing and re.search(_DENIED + "|out of pty", output) and re.search(sign, output):
            if not policy.processes:
                yield f"does not allow {words}", "--policy data grants that"
            elif not getattr(policy, name):
                yield f"does not allow {words}", f"`{name} = true` in a profile grants that"
            elif name == "unix_sockets" and "namespaces" in backend.layers:
                yield f"cannot have {words} here", "to keep the host's out takes Landlock and Linux 7.1"
            else:
                yield f"cannot have {words} here", "they need namespaces: see `codemode doctor`"
            return


def _is_listening(port: int) -> bool:
    """Asks the kernel's table, so that nothing is sent to a port that the command's output has named."""
    rows = (procfs.read("net/tcp") + procfs.read("net/tcp6")).splitlines()
    return any(row.split()[1].endswith(b":%04X" % port) and row.split()[3] == b"0A" for row in rows)


def _features(job: Job, output: str) -> Iterator[tuple[str, str]]:
    plan = job.plan

    def denied(words: str) -> bool:
        return bool(re.search(_DENIED, output) and re.search(words, output))

    if not plan.network and (re.search(_NO_ROUTE, output) or denied(r"\b(connect|urlopen|dial)\b")):
        host = re.search(_HOST, output)
        if plan.hosts:
            yield "reaches hosts only through a proxy", "have the program use $HTTPS_PROXY, or give --network"
        elif host:
            yield f"does not allow reaching {host[1]!r}", f"--allow {host[1]} or --network grants that"
        else:
            yield "does not allow reaching the network", "--allow HOST or --network grants that"
    if not plan.processes and (re.search(r"(?i)cannot fork", output) or denied(r"fork|spawn|subprocess")):
        yield "does not allow new processes", "--policy data grants that"
    if not plan.locks and denied(r"flock|lockf"):
        yield "does not allow file locks", "`locks = true` in a profile grants that"
    if plan.scratch and re.search(r"(?i)no space left|\bENOSPC\b", output) and not _is_other_disk_full(job):
        yield f"allows {format_size(plan.scratch)} of scratch space", "--scratch sets that"


def _is_other_disk_full(job: Job) -> bool:
    roots = filter(os.path.exists, job.layout.writable)
    return "/dev/full" in " ".join(job.command) or not all(os.statvfs(root).f_bavail for root in roots)
