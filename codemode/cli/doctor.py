"""`codemode doctor`: what works on this machine, and how to mend what does not."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass

import sandbox
from codemode.cli import NO_SANDBOX
from codemode.judge.languages import LANGUAGES, find_toolchain
from codemode.runtime.workers.node import find_node


@dataclass(frozen=True)
class _Interpreter:
    name: str
    usable: bool
    path: str | None = None
    version: str | None = None
    isolation: str | None = None
    reason: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", default="read-only", help="the policy to try each backend with")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(args: argparse.Namespace) -> int:
    backends = sandbox.detect(args.policy)
    chosen = next((backend.name for backend in backends if backend.usable), None)
    interpreters = [_python(), _node()]
    languages = [_language(name) for name in LANGUAGES]
    policy = sandbox.Policy.load(args.policy)
    no_forks = {
        each.name: sandbox.why_no_forks(sandbox.select(each.name, policy), policy) if each.usable else None
        for each in backends
    }
    if args.json:
        found = {
            "backends": [asdict(each) | {"why_no_forks": no_forks[each.name]} for each in backends],
            "interpreters": [*map(asdict, interpreters)],
            "languages": [*map(asdict, languages)],
        }
        print(json.dumps({"auto": chosen, **found}, indent=2))
    else:
        print("Backends")
        for backend in backends:
            summary = f"enforces with {', '.join(backend.enforces)}" + " (auto)" * (backend.name == chosen)
            _row(backend.name, backend.usable, backend.reason or summary)
            for caveat in backend.caveats:
                print(f"{'':26}note: {caveat}")
            if reason := no_forks[backend.name]:
                print(f"{'':26}note: each Python run starts a whole sandbox, which is slower: {reason}")
        print("Interpreters")
        for each in interpreters:
            _row(each.name, each.usable, each.reason or f"{each.version} at {each.path}; {each.isolation}")
        print("Judge's languages")
        for each in languages:
            _row(each.name, each.usable, each.reason or f"{each.version} at {each.path}")
    return 0 if chosen else NO_SANDBOX


def _row(name: str, usable: bool, text: str) -> None:
    print(f"  {name:<14}{'works' if usable else 'unusable':<10}{text}")


def _ask(path: str, *arguments: str) -> str:
    """What a program prints under `strict`. Raises with the cause if it does not run there."""
    done = sandbox.run_sync([path, *arguments], policy="strict", timeout=30)
    if done.exit_code:
        raise OSError(
            f"{path} fails under the strict policy ({done.status}): {done.stderr[-300:].decode('latin-1')!r}"
        )
    return done.stdout.decode(errors="replace").strip()


def _tried(name: str, path: str, *arguments: str) -> _Interpreter:
    """`arguments` make it print its version, and then how it isolates itself."""
    try:
        version, _, isolation = _ask(path, *arguments).partition(" ")
    except sandbox.SandboxUnavailable:
        return _Interpreter(name, False, path, reason=f"{path} has no usable backend to run in")
    except OSError as error:
        return _Interpreter(name, False, path, reason=f"{error}; put a real {name} executable first on PATH")
    return _Interpreter(name, True, path, version, isolation)


def _python() -> _Interpreter:
    script = "import sys; print(sys.version.split()[0], 'isolated by -I -S')"
    return _tried("python", sys.executable, "-I", "-S", "-c", script)


def _language(name: str) -> _Interpreter:
    try:
        toolchain = find_toolchain(name)
    except sandbox.SandboxUnavailable as error:
        return _Interpreter(name, False, reason=str(error).partition("\n")[0])
    return _Interpreter(name, True, toolchain.path, toolchain.version)


def _node() -> _Interpreter:
    try:
        node = find_node()
    except sandbox.SandboxUnavailable as error:
        return _Interpreter("node", False, reason=str(error))
    typescript = "runs TypeScript" if node.strips_types else "TypeScript needs 22.13"
    return _Interpreter(
        "node", True, node.path, node.version, f"{node.flag} blocks {node.blocks}; {typescript}"
    )
