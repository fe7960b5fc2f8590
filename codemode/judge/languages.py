"""How each language is compiled and run, and where its tools are on this machine."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

import sandbox

OUT = "out"
"""The folder in which a compiler leaves all that its program needs."""


class LanguageUnavailable(sandbox.SandboxUnavailable):
    """A language's compiler or interpreter is not installed, or does not work in the sandbox."""


@dataclass(frozen=True, kw_only=True)
class Language:
    """Commands are split at spaces, and each word is then filled in.

    `{source}` is the source's file, `{main}` is a Java program's main class, `{heap}` is twice the memory
    limit in MiB, and `{cache}` holds Go's compiled standard library. A first word is in `tool`'s folder.
    """

    tool: str
    """The program to look for on PATH."""
    version: str = "--version"
    source: str | Callable[[str], str]
    """The name of the source's file, or a function that gives it for the source."""
    empty: str = ""
    """A program that does nothing. If it fails, the machine is at fault."""
    compile: tuple[str, ...] = ()
    check: str | None = None
    """Checks the syntax of a language that is not compiled. It runs only once a case has failed."""
    run: str = f"./{OUT}/main"
    home: tuple[str, ...] = ()
    """What it needs from the folder above its `bin`."""
    env: Mapping[str, str] = field(default_factory=dict)


_JAVA_NOISE = r'//[^\n]*|/\*.*?(?:\*/|\Z)|""".*?(?:"""|\Z)|"(?:\\.|[^"\\\n])*+"?|' + r"'(?:\\.|[^'\\\n])*+'?"
_JAVA_TOKEN = re.compile(rf"{_JAVA_NOISE}|([{{}};]|[\w$]+)", re.DOTALL)
_IS_MODULE = re.compile(r"""^(?:import\s*[{*"']|import\s+\w|export\s)""", re.MULTILINE)


def _java_file(source: str) -> str:
    """javac insists that a file has the name of its public top-level type."""
    depth, words = 0, list[str]()
    for token in filter(None, _JAVA_TOKEN.findall(source)):
        if not depth and words[-1:] in (["class"], ["interface"], ["enum"], ["record"]) and "public" in words:
            return f"{token[:200]}.java"
        depth += (token == "{") - (token == "}")
        words = [] if token in "{};" else [*words[-8:], token]
    return "Main.java"


def java_main(classes: Mapping[str, bytes], source_file: str) -> str:
    """The class to run: among those whose constants name a `main(String[])`, the file's own comes first."""
    stem = source_file.removesuffix(".java")
    names = [
        path.removeprefix(f"{OUT}/").removesuffix(".class").replace("/", ".")
        for path, data in classes.items()
        if b"\x01\x00\x04main" in data and b"([Ljava/lang/String;)V" in data
    ]
    return min(names, key=lambda name: (name.rpartition(".")[2] != stem, name), default=stem)


_JVM = ("-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xshare:auto", "-Dfile.encoding=UTF-8")
_GO_ENV = {"GOCACHE": "{scratch}/.cache", "GOTOOLCHAIN": "local", "CGO_ENABLED": "0", "GOFLAGS": "-p=2"}

TABLE: dict[str, Language] = {
    "python": Language(tool=sys.executable, source="main.py"),  # It runs in a fork, with no command.
    "javascript": Language(
        tool="node",
        source=lambda source: "main.mjs" if _IS_MODULE.search(source) else "main.js",
        check="node --check {source}",
        run="node --stack-size=200000 --max-old-space-size={heap} --v8-pool-size=2 {source}",
        env={"OPENSSL_CONF": os.devnull},
    ),
    "c": Language(
        tool="gcc",
        source="main.c",
        empty="#include <stdio.h>\nint main() {}",
        compile=(f"gcc -std=gnu17 -O2 -pipe -o {OUT}/main {{source}} -lm -pthread",),
    ),
    "cpp": Language(
        tool="g++",
        source="main.cpp",
        empty="#include <cstdio>\nint main() {}",
        compile=(f"g++ -std=gnu++17 -O2 -pipe -o {OUT}/main {{source}} -pthread",),
    ),
    "java": Language(
        tool="javac",
        version="-version",
        source=_java_file,
        empty="class Main { public static void main(String[] args) {} }",
        compile=(f"javac -J{' -J'.join(_JVM)} -J-XX:TieredStopAtLevel=1 -proc:none -d {OUT} {{source}}",),
        run=f"java {' '.join(_JVM)} -ea -Xss256m -Xms16m -Xmx{{heap}}m -cp {OUT} {{main}}",
        home=("bin", "conf", "lib", "release"),
    ),
    "rust": Language(
        tool="rustc",
        source="main.rs",
        empty="fn main() {}",
        compile=(f"rustc --edition=2021 -O -Cstrip=symbols -Ccodegen-units=1 -o {OUT}/main {{source}}",),
        home=("bin", "lib"),
    ),
    "go": Language(
        tool="go",
        version="version",
        source="main.go",
        empty="package main\nfunc main() {}",
        compile=("/bin/cp -Rs {cache} .cache", f"go build -ldflags=-s -o {OUT}/main {{source}}"),
        home=("bin", "lib", "pkg", "src", "go.env", "VERSION"),
        env=_GO_ENV | {"GOMAXPROCS": "2"},
    ),
    "bash": Language(tool="bash", source="main.sh", check="bash -n {source}", run="bash {source}"),
}
LANGUAGES = tuple(TABLE)
_ALIASES = {
    "py": "python", "python3": "python", "js": "javascript", "node": "javascript", "nodejs": "javascript",
    "c++": "cpp", "golang": "go",
}  # fmt: skip


def language_named(name: str) -> str:
    language = _ALIASES.get(name.lower(), name.lower())
    if language not in TABLE:
        raise ValueError(f"language must be one of {', '.join(TABLE)}, not {name!r:.80}")
    return language


@dataclass(frozen=True)
class Toolchain:
    """A language's tools as they are installed here."""

    tool: str
    path: str
    """The real file of `tool`."""
    version: str
    needs: sandbox.Needs

    def command(self, template: str, **words: object) -> list[str]:
        first, *rest = (word.format(**words) for word in template.split())
        if "/" not in first:
            first = self.path if first == self.tool else os.path.join(os.path.dirname(self.path), first)
        return [first, *rest]


def find_toolchain(name: str, backend: str | sandbox.Backend = "auto") -> Toolchain:
    """Runs the language's tool once, in a sandbox. Raises LanguageUnavailable if that fails."""
    tool = TABLE[name].tool
    if not (path := shutil.which(tool)):
        raise LanguageUnavailable(f"{name} needs `{tool}`, which is not on PATH: install it")
    return _toolchain(name, path, backend, os.stat(path).st_ctime_ns)


@cache
def _toolchain(name: str, path: str, backend: str | sandbox.Backend, _changed: int) -> Toolchain:
    language = TABLE[name]

    def ask(*command: str, needs: sandbox.Needs = sandbox.Needs()) -> str:  # noqa: B008
        try:
            with sandbox.spawn(
                command, policy="data", backend=backend, needs=needs, env=_without_scratch(language.env),
                stderr=sandbox.STDOUT, limits=sandbox.Limits(timeout=120),
            ) as process:  # fmt: skip
                assert process.stdout
                said = process.stdout.read(4096).decode(errors="replace").strip()
                if not process.wait().exit_code:
                    return said
        except sandbox.StartError as error:
            said = str(error)
        raise LanguageUnavailable(
            f"{path} does not run in the sandbox ({said[-300:]!r}): put a real one first on PATH"
        )

    # rustup's proxy would look for its toolchain anew for each solution.
    real = f"{ask(path, '--print', 'sysroot')}/bin/rustc" if name == "rust" else os.path.realpath(path)
    prefix, needs = os.path.dirname(os.path.dirname(real)), sandbox.program(real)
    if prefix not in ("/", "/usr", "/usr/local"):
        needs |= sandbox.Needs(read=tuple(f"{prefix}/{part}" for part in language.home))
    lines = ask(real, language.version, needs=needs).splitlines()
    said = next((line for line in lines if not line.startswith("[")), "")  # A JVM may first log warnings.
    return Toolchain(language.tool, real, next(iter(re.findall(r"\d+(?:\.\d+)+", said)), said), needs)


def _without_scratch(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if "{scratch}" not in value}
