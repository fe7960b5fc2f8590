"""Gives a command the programs that its caller has: all of PATH, and the project's own environments.

A program that the sandbox could not see would be replaced, silently, by the next of its name on PATH. The
home folder is private in a sandbox, so each toolchain is also told where its files are.
"""

import os
import re
from collections.abc import Mapping

from sandbox.installs import Installs, folders_of, named_interpreters
from sandbox.layout import Layout, granted
from sandbox.needs import Needs
from sandbox.paths import ancestors, within
from sandbox.policy import Policy
from sandbox.protections import environments
from sandbox.seen import Seen

# Each names an installation, which need not be on PATH.
_PREFIXES = (
    "VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "CONDA_PREFIX", "PYENV_ROOT", "JAVA_HOME", "MAVEN_HOME",
    "M2_HOME", "GOROOT",
)  # fmt: skip
# These choose a program, or how it builds. They are passed on as they are.
_PASSED = (
    *_PREFIXES,
    "PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "GOENV_VERSION", "CONDA_DEFAULT_ENV", "CONDA_EXE",
    "CONDA_BUILD_SYSROOT", "PYTHONPATH", "PYTHONNOUSERSITE", "UV_PYTHON", "UV_PYTHON_PREFERENCE",
    "UV_MANAGED_PYTHON", "UV_NO_MANAGED_PYTHON", "UV_OFFLINE", "UV_FROZEN", "UV_LOCKED", "UV_NO_SYNC",
    "UV_DEFAULT_INDEX", "UV_INDEX_URL", "NVM_BIN", "NODE_PATH", "RUSTUP_TOOLCHAIN", "RUSTUP_AUTO_INSTALL",
    "RUSTFLAGS", "GOTOOLCHAIN", "GOFLAGS", "GOOS", "GOARCH", "CGO_ENABLED", "CC", "CXX", "AR", "CFLAGS",
    "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "PKG_CONFIG_PATH",
)  # fmt: skip
# These only tell us where to look.
_PLACES = (
    "XDG_DATA_HOME", "XDG_CONFIG_HOME", "PYTHONUSERBASE", "UV_PYTHON_INSTALL_DIR", "NVM_DIR", "RUSTUP_HOME",
    "CARGO_HOME", "GOPATH", "GOMODCACHE", "GOENV",
)  # fmt: skip
# A version manager takes the first of these that it finds on its way up from the working directory.
_VERSION_FILES = (
    ".python-version", ".ruby-version", ".node-version", ".go-version", ".nvmrc", "rust-toolchain",
    "rust-toolchain.toml",
)  # fmt: skip
# A word that goes with credentials, or a URL with a user, a query or a part as long as a key.
_SECRET = (
    r"(?i)token|passw|passphrase|secret|credential|auth|key\b|header|\benv\b|<properties"
    r"|://[^\s\"'<]*([@?]|/(?=[\w-]*\d)[\w-]{16})"
)
_URL_SECRET = _SECRET[_SECRET.index("://") :]
_XML_COMMENT = r"(?s)<!--.*?-->"

Settings = tuple[tuple[str, str], ...]


def settings(caller: Mapping[str, str], given: Mapping[str, str]) -> Settings:
    """The variables that bear on toolchains. Those `given` for the command outrank the caller's own."""
    names = (*_PASSED, *_PLACES)
    return tuple((name, value) for name in names if (value := given.get(name) or caller.get(name)))


def find(seen: Seen, policy: Policy, layout: Layout, search_path: str, variables: Settings) -> Needs:
    """What the toolchains need beyond `layout`, which is what `policy` alone grants."""
    venvs, home = environments(seen, layout), os.path.expanduser("~")
    return seen.recall(_find, policy, layout.cwd, search_path, variables, venvs, home)


def _find(
    seen: Seen,
    policy: Policy,
    cwd: str | None,
    search_path: str,
    variables: Settings,
    venvs: tuple[str, ...],
    home: str,
) -> Needs:
    found = _Toolchains(seen, granted(seen, policy, Needs(), cwd), dict(variables), home)
    found.add_path(search_path)
    for venv in venvs:
        found.add_base(venv)
    found.add_interpreters()
    if cwd:
        found.add_project(cwd)
        # With the network a build fetches what it lacks, which it could not put in a read-only cache.
        if policy.network == "deny":
            found.add_caches()
    found.add_maven(with_cache=bool(cwd) and policy.network == "deny")
    return found.needs()


class _Toolchains(Installs):
    def __init__(self, seen: Seen, layout: Layout, variables: dict[str, str], home: str) -> None:
        super().__init__(seen, layout)
        self._variables, self._home = variables, home
        self._folders: list[str] = []
        for name, value in variables.items():
            if name in _PASSED and not ("://" in value and re.search(_URL_SECRET, value)):
                self.env[name] = value

    def add_path(self, search_path: str) -> None:
        self._folders = folders_of(search_path, self.layout.cwd)
        prefixes = [self._variables.get(name, "") for name in _PREFIXES]
        done = set()
        for folder in [*self._folders, *(f"{each}/bin" for each in prefixes if os.path.isabs(each))]:
            # Windows' programs cannot start in a sandbox, and WSL takes seconds to list them.
            if folder.startswith("/mnt/c/") or not self.seen.is_folder(folder):
                continue
            real, links = self.seen.follow(folder)
            if self.is_trusted(folder):
                self.links.update(links)
            if real not in done:
                done.add(real)
                self._add_folder(folder, real)

    def _add_folder(self, folder: str, real: str) -> None:
        entries = self.seen.entries(real)
        if self.add_installation(f"{real}/program"):
            self.links.update(self.seen.follow(folder)[1])
        elif not self.layout.shows(real):
            if not self.is_trusted(folder):
                return
            self._add_programs(real, entries)
        self.seen.entries("/etc/alternatives")
        for entry in entries:
            if entry.is_symlink() and self._leads_out(entry.path) and self.seen.is_program(entry.path):
                self._add_with_interpreter(entry.path)

    def _add_programs(self, folder: str, entries: list[os.DirEntry[str]]) -> None:
        """Of a folder such as ~/bin, only the programs."""
        files = [entry for entry in entries if not entry.is_symlink()]
        programs = [e.path for e in files if not e.name.startswith(".") and self.seen.is_program(e.path)]
        others = sorted({entry.path for entry in files}.difference(programs))
        # Each path is a mount. A folder that is mostly programs is cheaper to grant whole, less the rest.
        if len(others) * 4 <= len(programs) and not within(self.seen.real(self._home) or "", [folder]):
            self.grant(folder)
            self.hide += others
        else:
            self.read.update(dict.fromkeys(programs))
            for entry in entries:
                if entry.is_symlink() and self.seen.is_program(entry.path):
                    self.add_program(entry.path)
        self.add_libraries(folder)
        for path in programs:
            self._add_interpreter(path)

    def _leads_out(self, link: str) -> bool:
        """Whether the sandbox might not find its target. /usr/bin has hundreds, so this is not remembered."""
        try:
            text = os.readlink(link)
            if text.startswith("/etc/alternatives/"):
                text = os.readlink(link := text)
        except OSError:
            return True
        if "/" not in text:  # Its target is another entry of this folder.
            return False
        target = os.path.normpath(text if text.startswith("/") else f"{link}/../{text}")
        return not (self.layout.shows(target) or target.startswith(("/bin/", "/sbin/", "/lib/"))) or (
            os.path.islink(target) and not self.is_shown(link)
        )

    def _add_with_interpreter(self, path: str) -> None:
        self.add_program(path)
        if self.is_trusted(path):
            self._add_interpreter(path)

    def _add_interpreter(self, script: str) -> None:
        for name in named_interpreters(self.seen.read(script, 256))[:1]:
            if os.path.isabs(name) and self.seen.is_program(name):
                self.add_program(name)

    def _which(self, name: str) -> str | None:
        return next(filter(self.seen.is_program, (f"{folder}/{name}" for folder in self._folders)), None)

    def _place(self, variable: str, default: str) -> str:
        """The folder that a variable names, or else its place in the home folder."""
        value = self._variables.get(variable, "")
        return value if os.path.isabs(value) else os.path.join(self._home, default)

    def _point(
        self, variable: str, default: str, parts: tuple[str, ...], closed: tuple[str, ...] = ()
    ) -> None:
        """Grants the parts of a folder, and names it in `variable`, if it has the first of them."""
        if self.seen.glob(folder := self._place(variable, default), parts[0]):
            self.grant_parts(folder, parts, closed)
            self.env[variable] = folder

    def _grant_settings(self, file: str) -> bool:
        """Grants a file of settings, unless it may hold a credential."""
        text = self.seen.text(file)
        return bool(text) and not re.search(_SECRET, text) and self.grant(file)

    def add_interpreters(self) -> None:
        """What Python, uv, nvm and rustup keep in the home folder."""
        self._point("PYTHONUSERBASE", ".local", ("lib/python*/site-packages",))
        pythons = self._place("XDG_DATA_HOME", ".local/share") + "/uv/python"
        self._point("UV_PYTHON_INSTALL_DIR", pythons, ("*py*-*",), ("*/pip.conf",))
        self._point("NVM_DIR", ".nvm", ("nvm.sh", "nvm-exec", "alias", "versions"), ("versions/*/*/etc",))
        if self._which("rustup") or self._which("cargo"):
            self._point("RUSTUP_HOME", ".rustup", ("toolchains", "settings.toml"))
        if self._which("go"):
            file = self._place("GOENV", self._place("XDG_CONFIG_HOME", ".config") + "/go/env")
            if self._grant_settings(file):
                self.env["GOENV"] = file

    def add_project(self, cwd: str) -> None:
        """The files above the working directory that choose a version, and environments kept elsewhere."""
        for folder in ancestors(cwd)[:-1]:
            for name in _VERSION_FILES:
                file = f"{folder}/{name}"
                if self.seen.real(file) == file and self.seen.read(file, 1):
                    self.grant(file)
        for name in (".venv", "venv"):
            if (real := self.seen.real(venv := f"{cwd}/{name}")) and self.add_installation(
                f"{real}/bin/python"
            ):
                self.links.update(self.seen.follow(venv)[1])

    def add_caches(self) -> None:
        """The packages that Cargo and Go have already fetched."""
        if self._which("cargo"):
            self._point("CARGO_HOME", ".cargo", ("registry", "git/checkouts", "git/db"))
            for name in ("config.toml", "config") if "CARGO_HOME" in self.env else ():
                self._grant_settings(f"{self.env['CARGO_HOME']}/{name}")
        if self._which("go"):
            modules = self._place("GOMODCACHE", self._place("GOPATH", "go").split(os.pathsep)[0] + "/pkg/mod")
            if self.seen.is_folder(f"{modules}/cache/download") and self.grant(modules):
                self.hide.append(f"{modules}/cache/vcs")
                self.env["GOMODCACHE"] = modules

    def add_maven(self, with_cache: bool) -> None:
        if not (mvn := self._which("mvn")):
            return
        prefix = os.path.dirname(os.path.dirname(self.seen.follow(mvn)[0]))
        for part in ("bin/m2.conf", "conf/logging", "conf/toolchains.xml"):  # Debian keeps these in /etc.
            self.grant(f"{prefix}/{part}")
        # On Landlock, Maven stops at settings that exist and are closed. Its own have examples in comments.
        text = self.seen.text(file := f"{prefix}/conf/settings.xml")
        is_stock = set(re.findall(r"<password>([^<]*)", text)) <= {"proxypass", "repopwd"}
        if is_stock and "<settings" in text and not re.search(_SECRET, re.sub(_XML_COMMENT, "", text)):
            self.grant(file)
        text = re.sub(_XML_COMMENT, "", self.seen.text(f"{self._home}/.m2/settings.xml"))
        named = re.search(r"<localRepository>\s*(.*?)\s*<", text)
        cache = named[1].replace("${user.home}", self._home) if named else f"{self._home}/.m2/repository"
        # Maven splits its options at spaces, and expands wildcards in them.
        if with_cache and re.fullmatch(r"/[^\s*?[]+", cache) and self._is_cache(cache) and self.grant(cache):
            # Maven notes which mirror each file came from, and without the user's settings it knows of none.
            options = [
                f"-Dmaven.repo.local={cache}",
                "-Daether.enhancedLocalRepository.trackingFilename=none",
            ]
            self.env["MAVEN_OPTS"] = " ".join(options)

    def _is_cache(self, folder: str) -> bool:
        return not within(self.seen.real(f"{self._home}/.m2") or self._home, [self.seen.real(folder) or "/"])
