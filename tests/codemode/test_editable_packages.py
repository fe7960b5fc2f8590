"""Scripts import a package from its checkout, and see none of the files around its code."""

import sys
import venv
from contextlib import closing

import pytest

import sandbox
from codemode import CodeMode

CODE = {
    "__init__.py": "from shop import cart",
    "cart.py": "total = 1",
    "pure/__init__.py": "",
    "pure/deep/tax.py": "rate = 2",
    "mixed/__init__.py": "",
    "mixed/0001_initial.py": "step = 3",
    "mixed/schema.json": "declared",
}
PRIVATE = [
    ".env",
    ".secrets.py",
    ".git/hooks/update.py",
    "config.yaml",
    "credentials.json",
    "db.sqlite3",
    "keys/server.pem",
    "mixed/.env",
    "mixed/.hidden.json",
    "mixed/orders.csv",
    "../.env",
    "../outside.json",
]
PROJECT = """
[tool.setuptools.package-data]
"shop.mixed" = ["*.json", ".*", "../../outside.json"]
other = ["*"]
"""
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {init!r}) if name == "shop" else None
sys.meta_path.append(Finder)
"""
READ = """
def read(path):
    try:
        return open(path).read()
    except OSError:
        return None
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def install(root, layout):
    """Lays `shop` out as an installer would. Returns the interpreter and the package's folder."""
    venv.create(root / "venv", symlinks=True)
    site = next(root.glob("venv/lib/*/site-packages"))
    package = root / "checkout" / ("src/shop" if layout == "src" else "shop")
    write(package, CODE | dict.fromkeys(PRIVATE, "secret"))
    write(root / "checkout", {"pyproject.toml": PROJECT})
    (package / "link.py").symlink_to("../.env")
    (package / "mixed/link.json").symlink_to("../credentials.json")
    (package / "uploads").mkdir()
    files = {"shop.pth": str(package.parent)}
    if layout == "finder":
        files = {"shop.pth": "import _finder", "_finder.py": FINDER.format(init=f"{package}/__init__.py")}
    elif layout == "link":
        files = {}
        (site / "shop").symlink_to(package)
    write(site, files)
    if layout != "path":  # that is a .pth file written by hand
        record = "".join(f"{name},,\n" for name in files or ["shop"])
        info = {"RECORD": record, "direct_url.json": '{"dir_info": {"editable": true}}'}
        write(site / "shop-1.0.dist-info", info)
    return str(root / "venv/bin/python"), package


@pytest.mark.parametrize(
    ("layout", "policy"),
    [*((layout, "data") for layout in ("flat", "src", "finder", "link")), ("path", "strict")],
)
def test_only_code_and_declared_data_are_readable(backend, tmp_path, layout, policy):
    check_what_is_readable(backend, tmp_path, layout, policy)


@pytest.mark.parametrize("layout", ["flat", "src", "finder", "link"])
def test_naming_a_package_opens_no_more_of_it(tmp_path, layout):
    check_what_is_readable("auto", tmp_path, layout, "strict")


def check_what_is_readable(backend, tmp_path, layout, policy):
    python, package = install(tmp_path, layout)
    script = f"""{READ}
import importlib, importlib.resources, shop.pure.deep.tax
print(shop.cart.total, shop.pure.deep.tax.rate, importlib.import_module("shop.mixed.0001_initial").step)
print(importlib.resources.files("shop.mixed").joinpath("schema.json").read_text())
[name for name in names for folder in (shop.__path__[0], package) if read(f"{{folder}}/{{name}}")]
"""
    inputs = {"names": [*PRIVATE, "link.py", "mixed/link.json", "cart.py"], "package": str(package)}
    packages = ["shop"] if policy == "strict" else []
    with closing(CodeMode(policy=policy, backend=backend, interpreter=python, packages=packages)) as cm:
        result = cm.run_sync(script, inputs=inputs)
    assert (result.stdout, result.value) == ("1 2 3\ndeclared\n", ["cart.py"] * 2), result.text


def test_a_grant_opens_more_and_what_the_application_writes_later_stays_closed(backend, tmp_path):
    python, package = install(tmp_path, "flat")
    policy = sandbox.Policy.load("data").grant(read=package / "config.yaml")
    script = f"{READ}\n[name for name in names if read(f'{package}/{{name}}')]"
    inputs = {"names": ["config.yaml", "later.db", "uploads/later.pdf", "pure/later.key"]}
    with closing(CodeMode(policy=policy, backend=backend, interpreter=python)) as cm, cm.session() as session:
        assert session.run_sync("import shop").ok
        write(package, {"later.db": "secret", "uploads/later.pdf": "secret"})
        assert session.run_sync(script, inputs=inputs).value == ["config.yaml"]
    write(package, {"pure/later.key": "secret"})
    with closing(CodeMode(policy=policy, backend=backend, interpreter=python)) as cm:
        assert cm.run_sync(script, inputs=inputs).value == ["config.yaml"]


def test_a_package_on_the_callers_path_is_whole_only_if_an_installer_put_it_there(
    backend, tmp_path, monkeypatch
):
    names = [f"{kind}_{backend}" for kind in ("vendored", "own")]
    write(tmp_path, {f"{name}/{file}": "1" for name in names for file in ("__init__.py", "table.json")})
    write(tmp_path, {"vendored-1.0.dist-info/RECORD": f"{names[0]}/__init__.py,,"})
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    script = f"{READ}\n[read(__import__(name).__path__[0] + '/table.json') for name in {names}]"
    with closing(CodeMode(backend=backend, packages=names)) as cm:
        assert cm.run_sync(script).value == ["1", None]


def test_an_editable_distribution_may_have_another_name_than_its_package(tmp_path):
    python, _ = install(tmp_path, "src")
    info = next(tmp_path.glob("venv/lib/*/site-packages/*.dist-info"))
    info.rename(info.with_name("my_store-1.0.dist-info"))
    assert sandbox.python(python, ["my-store"]).preload == ("shop",)


def test_a_lone_editable_module_imports(backend, tmp_path):
    python, package = install(tmp_path, "src")
    package.rename(package.with_name("old-shop"))
    write(package.parent, {"shop.py": "total = 4"})
    script = f"{READ}\nimport shop\n[shop.total, read('{package.parent}/.env')]"
    with closing(CodeMode(policy="data", backend=backend, interpreter=python)) as cm:
        assert cm.run_sync(script).value == [4, None]
