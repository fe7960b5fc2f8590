"""What runs in a machine that run.py has booted. Each step reports on the console, as one line of JSON."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).parents[2]
USERS = {"root": 0, "ordinary": 65534}
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
MOUNTS = {"/proc": "proc", "/sys": "sysfs", "/sys/fs/cgroup": "cgroup2", "/dev": "devtmpfs"}
MOUNTS |= {
    "/dev/pts": "devpts",
    "/dev/shm": "tmpfs",
    "/dev/mqueue": "mqueue",
    "/run": "tmpfs",
}
CODEMODE = ["-m", "codemode"]
STEPS = {
    "doctor": [*CODEMODE, "doctor", "--json"],
    "strict": [*CODEMODE, "verify", "--json", "--backend", "auto", "--policy", "strict"],
    "data": [*CODEMODE, "verify", "--json", "--backend", "auto", "--policy", "data"],
    "corpus": [__file__, "corpus"],
}


def run(*command, **options):
    return subprocess.run(command, env=ENVIRONMENT, **options)


def boot(runtime):
    for path, kind in MOUNTS.items():
        os.makedirs(path, exist_ok=True)
        run("busybox", "mount", "-t", kind, kind, path, check=True)
    os.dup2(console := os.open("/dev/console", os.O_WRONLY | os.O_NOCTTY), 1)
    os.dup2(console, 2)
    run("busybox", "ip", "link", "set", "lo", "up", check=True)
    run("ldconfig", check=True)
    for user, uid in USERS.items():
        command = ["/usr/bin/python3", __file__, "check", user]
        if runtime:
            contain(runtime, command, uid)
        else:
            run(*command, user=uid, group=uid, extra_groups=[], cwd="/tmp")


def contain(runtime, command, uid):
    """Runs `command` in a container of this machine's own files, with no capabilities."""
    os.makedirs(root := f"/run/bundle-{uid}/rootfs")
    os.chdir(f"{root}/..")
    run("busybox", "mount", "--bind", "/", root, check=True)
    run("runc", "spec", check=True)
    spec = json.loads(Path("config.json").read_text())
    spec["process"] = {
        "args": command,
        "cwd": "/tmp",
        "env": [f"{name}={value}" for name, value in ENVIRONMENT.items()],
        "user": {"uid": uid, "gid": uid},
        "capabilities": {},
    }
    spec["mounts"].append({"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"})
    if runtime == "runc":
        spec["linux"]["seccomp"] = dockers_filter()
    Path("config.json").write_text(json.dumps(spec))
    options = ["--network=none", "--ignore-cgroups"] if runtime == "runsc" else []
    command, streams = (
        [runtime, *options, "run", f"check-{uid}"],
        {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(command, env=ENVIRONMENT, text=True, **streams) as container:
        for line in container.stdout:
            print(line, end="", flush=True)


def dockers_filter():
    """Docker's default profile, as its daemon resolves it for x86-64 and no capabilities."""
    profile = json.loads(Path("/etc/docker.json").read_text())

    def applies(rule):
        only, never = rule.get("includes", {}), rule.get("excludes", {})
        is_ours = "amd64" in (only.get("arches") or ["amd64"]) and "amd64" not in never.get("arches", ())
        return is_ours and not only.get("caps")

    return {
        "defaultAction": profile["defaultAction"],
        "architectures": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
        "syscalls": list(filter(applies, profile["syscalls"])),
    }


def check(user):
    for step, arguments in STEPS.items():
        started = time.monotonic()
        done = run(sys.executable, *arguments, capture_output=True, text=True)
        report = {"user": user, "step": step, "seconds": round(time.monotonic() - started)}
        report |= {
            "status": done.returncode,
            "error": done.stderr,
            "found": json.loads(done.stdout or "null"),
        }
        print("\nreport", json.dumps(report), flush=True)


def corpus():
    """Prints what is wrong with each script's result, if anything."""
    sys.path.insert(0, str(folder := PROJECT / "tests/corpus"))
    import shop_tools

    import sandbox
    from codemode import CodeMode

    found = {}
    try:
        with CodeMode(shop_tools.TOOLS, packages=["numpy", "pandas"]) as mode:
            for name, expected in json.loads((folder / "expected.json").read_text()).items():
                shop_tools.reset()
                result = mode.run_sync((folder / f"scripts/{name}.py").read_text())
                is_right = {"value": result.value, "stdout": result.stdout} == expected
                found[name] = "" if is_right else f"{result.status}: {result.text[:300]}"
    except sandbox.SandboxUnavailable as error:
        print(error, file=sys.stderr)
        sys.exit(125)
    print(json.dumps(found))


if __name__ == "__main__":
    {"boot": boot, "check": check, "corpus": corpus}[sys.argv[1]](*sys.argv[2:])
