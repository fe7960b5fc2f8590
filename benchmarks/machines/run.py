"""Boots other kernels and containers under qemu, with no network, and runs doctor, verify and the corpus.

apt-get install mmdebstrap qemu-system-x86 qemu-system-arm e2fsprogs kmod cpio
python benchmarks/machines/run.py [MACHINE ...] [--cache FOLDER]

Run it as root, on Python 3.11 as the guests do. It prints the table in docs/security.md, and fails if a probe
is breached, a script is wrong, or a machine with no sandbox does not say so.
"""

import argparse
import compileall
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[2]
PACKAGES = """base-passwd bubblewrap busybox-static coreutils dash kmod libc-bin libseccomp2 libstdc++6
python3 tzdata util-linux"""
CONTAINERS = "runc runsc"
NO_LANDLOCK, NO_NAMESPACES = "lsm=lockdown,yama", "sysctl.user.max_user_namespaces=0"
# None of these bears on a sandbox, and each saves the emulator work.
FOR_SPEED = "mitigations=off norandmaps init_on_alloc=0 clearcpuid=rep_good"
MOST_SECONDS = 4 * 3600


class Architecture(NamedTuple):
    wheels: str
    qemu: str
    console: str


class Machine(NamedTuple):
    title: str
    architecture: str = "amd64"
    boot: str = ""
    container: str = ""
    has_sandbox: bool = True


ARCHITECTURES = {
    "amd64": Architecture("x86_64", "qemu-system-x86_64 -machine q35 -cpu Nehalem", "ttyS0"),
    "arm64": Architecture("aarch64", "qemu-system-aarch64 -machine virt -cpu cortex-a72", "ttyAMA0"),
}
MACHINES = {
    "x86-64": Machine("x86-64"),
    "arm64": Machine("arm64", "arm64"),
    "no-landlock": Machine("Landlock off", boot=NO_LANDLOCK),
    "no-namespaces": Machine("User namespaces off", boot=NO_NAMESPACES),
    "neither": Machine("Both off", boot=f"{NO_LANDLOCK} {NO_NAMESPACES}", has_sandbox=False),
    "docker": Machine("runc with Docker's seccomp profile and no capabilities", container="runc"),
    "gvisor": Machine("gVisor", container="runsc", has_sandbox=False),
}
# The first process. It leaves the initramfs, since no sandbox can pivot away from that.
INIT = """#!/busybox sh
/busybox mount -t devtmpfs dev /dev
for module in /modules/*; do /busybox insmod $module; done
until /busybox mount -t ext4 /dev/vda /root; do /busybox sleep 1; done
exec /busybox switch_root /root /bin/sh -c 'export PATH=/usr/bin:/bin
    python3 /opt/project/benchmarks/machines/guest.py boot "$container"; busybox poweroff -f'
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, **options).stdout


def debian(architecture, tree):
    """Packages are only unpacked, so nothing of another architecture has to run here."""
    names = [*PACKAGES.split(), *(CONTAINERS.split() if architecture == "amd64" else ())]
    draft = tree.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    run(
        "mmdebstrap", "--quiet", "--variant=extract", f"--architectures={architecture}",
        f"--include={','.join(names)},linux-image-{architecture}", "bookworm", draft,
    )  # fmt: skip
    for name in ("passwd", "group"):
        shutil.copy(draft / f"usr/share/base-passwd/{name}.master", draft / "etc" / name)
    for name in ("proc", "sys", "dev", "run", "tmp", "var/tmp", "mnt", "root"):
        (draft / name).mkdir(exist_ok=True)
    for name in ("tmp", "var/tmp"):
        (draft / name).chmod(0o1777)
    [version] = (draft / "lib/modules").iterdir()
    run("depmod", "--basedir", draft, version.name)
    compileall.compile_dir(draft / "usr/lib/python3.11", ddir="/usr/lib/python3.11", quiet=2)
    if architecture == "amd64":
        with tempfile.TemporaryDirectory() as folder:
            run("apt-get", "download", "-qq", "golang-github-docker-docker-dev", cwd=folder)
            run("dpkg-deb", "--extract", next(Path(folder).glob("*.deb")), folder)
            shutil.copy(next(Path(folder).rglob("profiles/seccomp/default.json")), draft / "etc/docker.json")
    draft.rename(tree)


def install(architecture, tree):
    """The project as it is now, with what it depends on and what the corpus imports."""
    needs = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    site = tree / "usr/local/lib/python3.11/dist-packages"
    run(
        sys.executable, "-m", "uv", "pip", "install", "--quiet", "--link-mode=copy", "--target", site,
        "--python", sys.executable, "--only-binary=:all:",
        f"--python-platform={ARCHITECTURES[architecture].wheels}-manylinux_2_36", *needs, "numpy", "pandas",
    )  # fmt: skip
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("codemode", "sandbox", "tests/corpus", "benchmarks/machines"):
        target = (tree / "opt/project" if "/" in name else site) / name
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(PROJECT / name, target, ignore=ignore)
    for tests in list(site.glob("*/tests")):
        shutil.rmtree(tests)
    compileall.compile_dir(site, ddir=f"/{site.relative_to(tree)}", quiet=2)


def initramfs(tree, path):
    [version] = (tree / "lib/modules").iterdir()
    wanted = "virtio_pci", "virtio_blk", "crc32c_generic", "ext4"
    steps = run("modprobe", "-a", "--show-depends", "-d", tree, "-S", version.name, *wanted, text=True)
    modules = dict.fromkeys(line.split()[1] for line in steps.splitlines() if line.startswith("insmod"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for each in ("modules", "dev", "root"):
            (folder / each).mkdir()
        for number, module in enumerate(modules):
            shutil.copy(module, folder / f"modules/{number:02}.ko")
        shutil.copy(tree / "bin/busybox", folder)
        (folder / "init").write_text(INIT)
        (folder / "init").chmod(0o755)
        names = "\n".join(str(each.relative_to(folder)) for each in folder.rglob("*"))
        path.write_bytes(run("cpio", "--quiet", "-o", "-H", "newc", input=names.encode(), cwd=folder))


def build(architecture, cache):
    if not (tree := cache / architecture).exists():
        debian(architecture, tree)
    install(architecture, tree)
    initramfs(tree, tree.with_suffix(".initrd"))
    tree.with_suffix(".disk").unlink(missing_ok=True)
    run("mkfs.ext4", "-q", "-O", "^has_journal", "-d", tree, tree.with_suffix(".disk"), "2G")


def boot(machine, cache, log):
    """What the guest reports. Its clock counts instructions, so a busy host causes no timeout there."""
    tree, architecture = cache / machine.architecture, ARCHITECTURES[machine.architecture]
    options = f"console={architecture.console} loglevel=1 panic=-1 {FOR_SPEED} {machine.boot}"
    command = [
        *architecture.qemu.split(), "-accel", "tcg", "-icount", "shift=1,sleep=off", "-smp", "1", "-m", "3G",
        "-nic", "none", "-display", "none", "-monitor", "none", "-no-reboot", "-serial", f"file:{log}",
        "-kernel", next(tree.glob("boot/vmlinuz-*")), "-initrd", tree.with_suffix(".initrd"),
        "-drive", f"file={tree.with_suffix('.disk')},format=raw,if=virtio,snapshot=on",
        "-append", f"{options} container={machine.container}",
    ]  # fmt: skip
    run(*command, stdin=subprocess.DEVNULL, timeout=MOST_SECONDS)
    lines = log.read_text(errors="replace").splitlines()
    return [json.loads(line.removeprefix("report ")) for line in lines if line.startswith("report ")]


def judge(machine, reports):
    """The cells of one user's row, and what is wrong."""
    steps = {report["step"]: report for report in reports}
    if missing := {"doctor", "strict", "data", "corpus"} - set(steps):
        return ["?"] * 4, [f"it never reported {', '.join(sorted(missing))}"]
    if not machine.has_sandbox:
        faults = [
            f"{name} gave status {step['status']}" for name, step in steps.items() if step["status"] != 125
        ]
        return ["none: status 125, with the remedy", "-", "-", "-"], faults
    if faults := [f"{name}: {step['error'][-500:]}" for name, step in steps.items() if not step["found"]]:
        return ["?"] * 4, faults
    cells = [f"`{steps['doctor']['found']['auto']}`"]
    for policy in ("strict", "data"):
        probes = steps[policy]["found"]["probes"]
        counts = Counter(probe["status"] for probe in probes)
        cells.append(f"{counts['held']} / {counts['unchecked']} / {counts['breached']}")
        faults += [
            f"{policy}: {probe['name']} is breached" for probe in probes if probe["status"] == "breached"
        ]
    wrong = {name: text for name, text in steps["corpus"]["found"].items() if text}
    faults += [f"{name}: {text}" for name, text in wrong.items()]
    return [*cells, f"{len(steps['corpus']['found']) - len(wrong)} right"], faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("machines", nargs="*", metavar="MACHINE", help=f"of {', '.join(MACHINES)}")
    parser.add_argument("--cache", type=Path, default=PROJECT / ".machines_cache", help="for disks and logs")
    args = parser.parse_args()
    if unknown := set(args.machines) - set(MACHINES):
        parser.error(f"no such machine: {', '.join(unknown)}")
    cache, built, faults = args.cache.resolve(), set(), []
    cache.mkdir(exist_ok=True)
    print(
        "| machine | user | backend | `strict` | `data` | corpus |", "| --- " * 6 + "|", sep="\n", flush=True
    )
    for name in args.machines or MACHINES:
        machine = MACHINES[name]
        if machine.architecture not in built:
            build(machine.architecture, cache)
            built.add(machine.architecture)
        reports = boot(machine, cache, cache / f"{name}.log")
        for user in ("root", "ordinary"):
            cells, wrong = judge(machine, [report for report in reports if report["user"] == user])
            faults += [f"{name}, {user}: {fault}" for fault in wrong]
            print(f"| {machine.title} | {user} | {' | '.join(cells)} |", flush=True)
    print("", *faults, f"Each machine's console, with every finding, is in {cache}.", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
