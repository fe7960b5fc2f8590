import venv

import pytest

import sandbox


def install(site, name, files, requires=()):
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("".join(f"Requires-Dist: {each}\n" for each in requires))
    (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for file, text in files.items():
        (site / file).parent.mkdir(exist_ok=True)
        (site / file).write_text(text)
    return info


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    root = tmp_path_factory.mktemp("environment")
    venv.create(root / "venv", symlinks=True)
    site = next(root.glob("venv/lib/*/site-packages"))
    install(site, "Py_Top", {"top/__init__.py": "import needed"}, ["needed>=1", "spare; extra == 'all'"])
    install(site, "needed", {"needed.py": ""})
    install(site, "spare", {"spare.py": ""})
    (root / "checkout/mine").mkdir(parents=True)
    (root / "checkout/mine/__init__.py").touch()
    (root / "checkout/.env").touch()
    info = install(site, "mine", {"mine.pth": str(root / "checkout")})
    (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    return root


def output(interpreter, script, backend="auto"):
    script = f"import sys; sys.path += {interpreter.search_path}\n{script}"
    command = [interpreter.executable, "-IS", "-c", script]
    with sandbox.spawn(
        command, policy="strict", backend=backend, needs=interpreter.needs, stderr=sandbox.STDOUT
    ) as process:
        return process.stdout.read().decode()


@pytest.mark.parametrize("name", ["top", "py-top"])
def test_a_package_brings_its_requirements_and_no_others(backend, environment, name):
    interpreter = sandbox.python(environment / "venv/bin/python", [name])
    assert interpreter.preload == ("top",)
    assert output(interpreter, "import top; print('ok')", backend) == "ok\n"
    assert "Error" in output(interpreter, "import spare", backend)


def test_all_packages_exposes_an_editable_package_but_not_its_checkout(environment):
    interpreter = sandbox.python(environment / "venv/bin/python", all_packages=True)
    assert interpreter.locations == {"mine": f"{environment}/checkout/mine/__init__.py"}
    script = f"import spare; open({interpreter.locations['mine']!r}); open('{environment}/checkout/.env')"
    assert ".env'" in output(interpreter, script).splitlines()[-1]


def test_time_zones_are_readable_wherever_the_interpreter_was_built_to_look(backend, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    for folder in ("zones", "other"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "UTC").write_text("TZif")
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "built.pth").write_text(
        f"import sysconfig; sysconfig.get_config_vars()['TZPATH'] = '/absent::{tmp_path}/zones'"
    )
    interpreter = sandbox.python(tmp_path / "venv/bin/python")
    assert output(interpreter, f"print(open('{tmp_path}/zones/UTC').read())", backend) == "TZif\n"
    assert "Error" in output(interpreter, f"open('{tmp_path}/other/UTC')", backend)


def test_compiled_packages_find_their_libraries(backend):
    script = (
        "import numpy, sqlite3, ssl, zoneinfo; zoneinfo.ZoneInfo('Asia/Tokyo'); print(numpy.ones(3).sum())"
    )
    assert output(sandbox.python(packages=["numpy"]), script, backend) == "3.0\n"


def test_an_unknown_package_or_interpreter_names_the_remedy():
    with pytest.raises(ValueError, match=r"'no_such_package' is not installed.*pip install"):
        sandbox.python(packages=["no_such_package"])
    for path in ("/no/such/python", "true"):
        with pytest.raises(ValueError, match=r"CPython 3\.11 or later"):
            sandbox.python(path)
