"""Says what the policy refused a failed command, and which flag grants it.

The command's output only suggests where to look. A hint is given once the layout and the host's own files
bear it out, so a typo gets none. No hint has a say in the outcome.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from sandbox.backends.base import Backend, Job
from sandbox.layout import Layout
from sandbox.limits import format_size
from sandbox.paths import ancestors, within
from sandbox.plan import Opening, Plan
from sandbox.policy import Policy
from sandbox.seen import Seen
from sandbox.supervisor import procfs

_MOST_HINTS, _MOST_LINES = 3, 40
_READ_ONLY = r"(?i)read-only file system|\bEROFS\b|resource busy|\bEBUSY\b"
_DENIED = r"(?i)permission denied|not permitted|\b(EACCES|EPERM)\b"
_MISSING = r"(?i)no such file|not found|nonexistent|cannot (open|find)|can't (open|cd)|not exist|\bENOENT\b"
_WRITING = r"(?i)\b(creat|touch|writ|remov|mov|renam|mkdir|unlink|chang|lock)"
_NO_ROUTE = r"(?i)name resolution|resolve host|network is unreachable|\b(EAI_AGAIN|ENETUNREACH)\b|getaddrinfo"
_HOST = r"(?:resolve host:? |EAI_AGAIN |host=')([\w.-]+)"
_LOCAL_PORT = r"(?:127\.0\.0\.1|localhost)\W{1,6}(?:\(127\.0\.0\.1\), )?(?:port[ =])?(\d{2,5})\b"
_REFUSED = r"(?i)refused|(failed to|could not|couldn't|cannot|can't|unable to) connect"
_CLIENT = r"\b(connect|urlopen|dial)\b"
_NEW_SOCKET = "_socket.socket.__init__"  # Python's traceback ends so, whatever the socket was for.
_OPENINGS = {
    "unix_sockets": (
        "Unix sockets",
        r"AF_UNIX|\.sock\b|(?i:unix[- ](domain )?socket)|multiprocessing/connection",
    ),
    "loopback": ("ports of its own", r"\b(listen|bind|server_bind|create_server|socketserver)\b"),
    "ptys": ("pseudo-terminals", r"\bptys?\b|openpty|ptmx"),
    "shared_memory": ("shared memory", r"\bmmap\b|shmget|shared memory"),
}
_EVERY_OPENING = frozenset(get_args(Opening))
_MOVE = r"\b(?:cd |pushd |chdir\b|cwd=|(?:make|git|env|ninja|tar|go) (?:.{0,200}? )??-C)|--directory\b"
_FIRST_MOVE = (
    r"""(?:\S*sh -\w*c +cd|\S*(?:make|git|env|ninja) -C) +('[^']+'|"[^"$`]+"|[\w./+@-]+)(?=$|[ ;&])"""
)
# What a tool says where its project's file is missing, if that does not name the file.
_PROJECT_FILES = {
    r"No rule to make target|no makefile found": ("Makefile", "makefile", "GNUmakefile"),
    r"not a git repository": (".git",),
    r"could not find `Cargo\.toml`": ("Cargo.toml",),
    r"go\.mod file not found|main module": ("go.mod",),
    r"ENOENT.*package\.json": ("package.json",),
    r"no POM in this directory": ("pom.xml",),
}
_GIT_WRITE = (
    r"\bgit +(add|am|checkout|cherry-pick|commit|fetch|merge|mv|pull|rebase|reset|restore|revert|rm|switch"
    r"|stash(?! +(?:list|show)))(?![\w-])"
)


def denials(
    policy: Policy, backend: Backend, job: Job, hosts: Sequence[str], output: str, folder: str | None
) -> list[str]:
    """A line for each thing that was refused, such as `hosts`.

    `output` is the end of what was printed, and `folder` is where the caller meant the command to run.
    """
    command, layout = " ".join(job.command), job.layout
    found = [(f"does not allow reaching {host}", f"--allow {host} grants that") for host in hosts]
    found += [*_paths(backend, job, command, output)] or [*_operands(layout, command, output)]
    found += [*_git(layout, command), *_elsewhere(layout, folder, output)]
    found += [*_openings(policy, backend, job, output), *_features(backend, job, output)]
    lines = {remedy: f"policy {policy.name!r} {refused}; {remedy}" for refused, remedy in found}
    return [*lines.values()][:_MOST_HINTS]


def partial_view(layout: Layout, output: str) -> list[str]:
    """A line if git has taken files that it cannot see for deleted, or has stumbled on a hidden one."""
    if not layout.cwd:
        return []
    top = layout.repository or layout.cwd
    from_here = re.findall(r"(?m)(?:deleted: +|^ D )(.*)", output)
    from_top = re.findall(r"(?m)^--- a/(.*)\n\+\+\+ /dev/null", output)
    from_top += re.findall(r"(?m)^ delete mode \d+ (.*)", output)
    from_top += re.findall(r"(?m)^error: (.*): (?:unsupported file type|can only add regular)", output)
    paths = [f"{layout.cwd}/{name}" for name in from_here] + [f"{top}/{name}" for name in from_top]
    for path in filter(os.path.exists, map(os.path.normpath, paths)):
        if layout.access(path) == "hide":
            return [
                f"git tracks {path!r}, which is hidden, and so takes it for changed or deleted; "
                "leave it out with a pathspec, or use `protect` in place of `hide`"
            ]
        if layout.repository and not layout.shows(path):
            flag = _flag("read", top)
            return [f"git takes the files outside the working directory for deleted; {flag} shows them"]
    return []


def _flag(name: str, path: str) -> str:
    return f"--{name} {shlex.quote(path) if path.isprintable() else ascii(path)}"


def _paths(backend: Backend, job: Job, command: str, output: str) -> Iterator[tuple[str, str]]:
    layout, signs = job.layout, (_READ_ONLY, _DENIED, _MISSING)
    lines = [line for line in output.splitlines() if any(re.search(sign, line) for sign in signs)]
    told = _entered_by_make(output)
    folder = told or _folder(layout, command)
    for line in lines[-_MOST_LINES:]:
        for name in _names(line):
            if not (os.path.isabs(name) or folder):
                continue
            path = os.path.realpath(os.path.join(folder or "/", name))
            # Mounts refuse with "read-only" or "no such file". They deny only what is hidden or closed.
            is_closed = layout.access(path) == "hide" or path == layout.closed_cwd
            if "mounts" in backend.layers and re.search(_DENIED, line) and not is_closed:
                continue
            wrote = re.search(_WRITING, line.replace(name, "")) or re.search(
                rf">\s*['\"]?{re.escape(name)}", command
            )
            is_path = wrote or os.path.lexists(path) or "/" in name or f"'{name}'" in line
            if within(path, ("/dev", "/proc", "/sys")) or not (is_path or re.search(_READ_ONLY, line)):
                continue
            is_temporary = os.path.dirname(name) == "/tmp" and job.plan.scratch and not os.path.lexists(path)
            if is_temporary and not layout.shows(path) and not re.search(_MISSING, line):
                yield f"does not allow writing {path!r}", "temporary files go in $TMPDIR"
                break
            if hint := _path(layout, path, line, bool(wrote)):
                # A script may have changed its folder unseen, so its own name for the file is the true one.
                is_sure = name in command or os.path.lexists(path) or (told and not re.search(_MOVE, output))
                yield hint if is_sure else (hint[0].replace(repr(path), repr(name)), hint[1])
                break


def _entered_by_make(output: str) -> str | None:
    """The folder of the make that failed first, if it has said so."""
    failed = re.search(r"(?m)^(g?make(?:\[\d+\])?): \*\*\*", output)
    entered = failed and re.findall(rf"(?m)^{re.escape(failed[1])}: Entering directory .(/.*)'$", output)
    return str(entered[-1]) if entered and "\0" not in entered[-1] else None


def _folder(layout: Layout, command: str) -> str | None:
    """Where the command's relative paths start, or None if its changes of folder cannot be followed."""
    moves = len(re.findall(_MOVE, command))
    if not (layout.cwd and moves):
        return None if moves else layout.cwd or layout.closed_cwd
    first = re.match(_FIRST_MOVE, command) if moves == 1 else None
    folder = first and os.path.realpath(os.path.join(layout.cwd, first[1].strip("'\"")))
    if not folder:
        return None
    return folder if os.path.isdir(folder) and layout.shows(folder) else layout.cwd  # The move itself failed.


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s'\"`;&|<>(),=\0]+", text)[:200]


def _operands(layout: Layout, command: str, output: str) -> Iterator[tuple[str, str]]:
    """`sed -i` names only its temporary file, and `cp -r` only the copy, so the command line must tell."""
    is_busy = re.search(r"(?i)resource busy|\bEBUSY\b", output)
    is_special = re.search(r"special file|not a regular file", output)
    if (is_busy or is_special) and (folder := _folder(layout, command)):
        for path in (os.path.realpath(os.path.join(folder, word)) for word in _words(command)):
            if path in layout.hidden_files:
                yield _hidden(path)
            elif is_busy and path in layout.protected and os.path.isfile(path):
                yield _protected(layout, path)


def _elsewhere(layout: Layout, folder: str | None, output: str) -> Iterator[tuple[str, str]]:
    """The command has missed a file that lies in the caller's folder, which the policy does not grant."""
    if layout.cwd or not folder:
        return
    names = [name for sign, files in _PROJECT_FILES.items() if re.search(sign, output) for name in files]
    for line in [line for line in output.splitlines() if re.search(_MISSING, line)][-_MOST_LINES:]:
        # Python puts the folder that it started in before the name of its script.
        names += [re.sub(r"^/(.*/sandbox_\w+/(\w{16}/)?|tmp/|/)", "", name) for name in _names(line)]
    if any(not os.path.isabs(name) and os.path.exists(os.path.join(folder, name)) for name in names):
        effect = "cannot read" if layout.closed_cwd else "did not start in"
        yield (
            f"has no working directory, so the command {effect} {folder!r}",
            '--policy read-only, or `working_directory = "read"` in a profile, grants that',
        )


def _names(line: str) -> list[str]:
    """What may be a path in a message: quoted, or just before its reason, or else any word with a slash."""
    quoted = re.findall(r"(?<!\w)['\"`\u2018]([^'\"\u2019]+)['\"\u2019]", line)
    *parts, _ = line.split(": ")
    last = [parts[-1], parts[-1].rpartition(" ")[2]] if parts else []
    if last and " " in last[0] and not os.path.isabs(last[0]):
        del last[0]
    words = re.findall(r"[^\s:'\"()]*/[^\s:'\"(),]+", line.partition(": ")[2])
    return [
        name
        for name in (quoted or [*last, *words])[:8]
        if name and not re.search(r"\0|^(\w*Error|E[A-Z]+)$", name)
    ]


def _path(layout: Layout, path: str, line: str, wrote: bool) -> tuple[str, str] | None:
    access, exists = layout.access(path), os.path.exists(path)
    entry = next((up for up in (path, *ancestors(path)) if up in layout.paths), path)
    if access == "write" or not (exists or os.path.isdir(os.path.dirname(path))):
        return None
    if access == "hide" and within(entry, layout.named + layout.writable):
        return _hidden(entry) if exists or wrote else None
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


def _hidden(path: str) -> tuple[str, str]:
    return f"hides {path!r}", "drop it from `hide` to open it"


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
    granted = _granted(backend, plan)
    if "loopback" in granted and re.search(_REFUSED, output):
        yield from _host_ports(job, output)
    if not re.search(_DENIED + r"|out of pty|openpty.*\n(.*\n)?FileNotFoundError", output):
        return
    evidence = output + _sources(job) if _NEW_SOCKET in output else output
    for name, (words, sign) in _OPENINGS.items():
        is_missing = name not in granted and not (name == "loopback" and plan.network)
        if is_missing and re.search(sign, evidence):
            if name not in _granted(backend, replace(plan, processes=True, openings=_EVERY_OPENING)):
                is_kernel = name == "unix_sockets" and "namespaces" in backend.layers
                yield (
                    f"cannot have {words} here",
                    (
                        "to keep the host's out takes Landlock and Linux 7.1"
                        if is_kernel
                        else "they need namespaces: see `codemode doctor`"
                    ),
                )
            elif not policy.processes:
                yield f"does not allow {words}", "--policy data grants that"
            elif not getattr(policy, name):
                yield f"does not allow {words}", f"`{name} = true` in a profile grants that"
            return


def _granted(backend: Backend, plan: Plan) -> frozenset[str]:
    can_fork = backend.can_fork(replace(plan, role="isolating_server"))
    return backend.openings(plan.for_fork() if can_fork else plan)


def _sources(job: Job) -> str:
    """The command line, and the start of the files on it that the sandbox could read."""
    command, seen = " ".join(job.command[1:]), Seen()
    files = [seen.real(os.path.join(job.layout.cwd or "/", word)) for word in _words(command)[:8]]
    texts = [os.fsdecode(seen.read(file, 1 << 16)) for file in files if file and job.layout.shows(file)]
    return "\n".join(["", command, *texts])


def _host_ports(job: Job, output: str) -> Iterator[tuple[str, str]]:
    """Python's errors name no port, so then it is looked for in what the command was given."""
    ports = re.findall(_LOCAL_PORT, output) or re.findall(
        _LOCAL_PORT, " ".join([_sources(job), *job.env.values()])
    )
    for port in [*dict.fromkeys(ports)][:8]:
        is_open = {f"127.0.0.1:{port}", f"localhost:{port}"} & {*job.plan.hosts}
        if not is_open and _is_listening(int(port)):
            yield (
                f"has its own loopback, apart from the host's port {port}",
                f"--allow 127.0.0.1:{port} opens that",
            )


def _is_listening(port: int) -> bool:
    """Asks the kernel's table, so that nothing is sent to a port that the command's output has named."""
    rows = (procfs.read("net/tcp") + procfs.read("net/tcp6")).splitlines()
    return any(row.split()[1].endswith(b":%04X" % port) and row.split()[3] == b"0A" for row in rows)


def _features(backend: Backend, job: Job, output: str) -> Iterator[tuple[str, str]]:
    plan = job.plan

    def denied(words: str) -> bool:
        return bool(re.search(_DENIED, output) and re.search(words, output))

    if not plan.network and (re.search(_NO_ROUTE, output) or denied(_CLIENT)):
        host = re.search(_HOST, output)
        if plan.hosts:
            yield "reaches hosts only through a proxy", "have the program use $HTTPS_PROXY, or give --network"
        elif "namespaces" not in backend.layers:  # It has no allow list.
            yield (
                f"does not allow reaching {repr(host[1]) if host else 'the network'}",
                "--network grants that",
            )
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
