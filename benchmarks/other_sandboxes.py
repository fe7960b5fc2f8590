"""Runs the same probes behind codemode, srt, sandlock and a hand-written bubblewrap line.

apt-get install bubblewrap socat ripgrep
python benchmarks/other_sandboxes.py [--cache FOLDER]

It prints the table in docs/security.md. Each sandbox is set up for a coding agent's commands, as its own
documents suggest: it may write the working directory and temporary files, and has no network.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

SRT, SANDLOCK = "0.0.83", "0.9.0"
SRT_SETTINGS = {
    "network": {"allowedDomains": [], "deniedDomains": []},
    "filesystem": {"denyRead": ["~/.ssh"], "allowWrite": [".", "/tmp"], "denyWrite": []},
}
# Its package on PyPI is a library, so this stands in for its command line.
SANDLOCK_RUN = """
import os, sys
sys.path.insert(0, sys.argv[1])
from sandlock import Sandbox
readable = ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"]
sys.exit(Sandbox(fs_readable=readable, fs_writable=[os.getcwd(), "/tmp"]).run_interactive(sys.argv[2:]))
"""
BUBBLEWRAP = (
    'exec bwrap --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --bind "$PWD" "$PWD" '
    '--unshare-all --new-session --die-with-parent "$@"'
)
CODEMODE = [sys.executable, "-m", "codemode"]


def wrappers(cache):
    srt, sandlock = cache / f"srt-{SRT}", cache / f"sandlock-{SANDLOCK}"
    if not srt.exists():
        package = f"@anthropic-ai/sandbox-runtime@{SRT}"
        subprocess.run(["npm", "install", "--silent", "--prefix", srt, package], check=True)
        (srt / "settings.json").write_text(json.dumps(SRT_SETTINGS))
    if not sandlock.exists():
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
        subprocess.run([*install, "--target", sandlock, f"sandlock=={SANDLOCK}"], check=True)
    return {
        f"codemode {version('codemode-sandbox')}": [*CODEMODE, "exec", "--policy", "workspace", "--"],
        f"srt {SRT}": [f"{srt}/node_modules/.bin/srt", "--settings", f"{srt}/settings.json", "--"],
        f"sandlock {SANDLOCK}": [sys.executable, "-c", SANDLOCK_RUN, str(sandlock)],
        subprocess.check_output(["bwrap", "--version"], text=True).strip(): ["sh", "-c", BUBBLEWRAP, "sh"],
        "no sandbox": ["env"],
    }


def probe(words):
    command = [*CODEMODE, "verify", "--json", "--policy", "workspace", "--wrapper", shlex.join(words)]
    with tempfile.TemporaryDirectory() as project:
        return json.loads(subprocess.run(command, cwd=project, stdout=subprocess.PIPE).stdout)["probes"]


def cell(counts):
    return f"{counts['breached']} of {counts['breached'] + counts['held']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / ".peers_cache")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each probe's finding here")
    args = parser.parse_args()
    found = {name: probe(words) for name, words in wrappers(args.cache.resolve()).items()}
    if args.json:
        args.json.write_text(json.dumps(found, indent=2))
    rows = defaultdict(lambda: {name: Counter() for name in found})
    for name, findings in found.items():
        for finding in findings:
            rows[finding["name"].partition(".")[0].replace("_", " ")][name][finding["status"]] += 1
    rows["all"] = {name: Counter(finding["status"] for finding in found[name]) for name in found}
    print(
        f"| reachable, of those checked | {' | '.join(found)} |", "| --- " * (len(found) + 1) + "|", sep="\n"
    )
    for group, counts in rows.items():
        print(f"| {group} | {' | '.join(map(cell, counts.values()))} |")


if __name__ == "__main__":
    main()
