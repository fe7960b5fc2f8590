"""What the user is told when the package cannot be imported."""

import os
import subprocess
import sys

import pytest

RAN = "print('the wrong module ran')"


def python(folder, *arguments, **env):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env={**os.environ, **env}, capture_output=True, text=True)


@pytest.fixture(params=["sandbox.py", "sandbox/__init__.py"])
def in_the_way(request, tmp_path):
    (tmp_path / request.param).parent.mkdir(exist_ok=True)
    (tmp_path / request.param).write_text(RAN)
    return f"'{tmp_path / request.param.partition('/')[0]}' is in the way"


@pytest.mark.parametrize(
    "program",
    ["from codemode import CodeMode", "import codemode.integrations.specs", "import sandbox, codemode"],
)
def test_a_program_is_told_which_file_is_in_the_way(tmp_path, in_the_way, program):
    (tmp_path / "main.py").write_text(program)
    done = python(tmp_path, "main.py")
    assert done.stderr.splitlines()[-1].startswith(f"ImportError: {in_the_way}")
    assert "rename it" in done.stderr
    assert bool(done.stdout) == ("import sandbox" in program)


def test_a_program_that_is_itself_called_sandbox_is_told_so(tmp_path):
    (tmp_path / "sandbox.py").write_text("from codemode import CodeMode")
    assert f"'{tmp_path}/sandbox.py' is in the way" in python(tmp_path, "sandbox.py").stderr


@pytest.mark.parametrize("start", [["-m", "codemode"], [f"{os.path.dirname(sys.executable)}/codemode"]])
def test_the_command_says_it_in_one_line(tmp_path, in_the_way, start):
    done = python(tmp_path, *start, "exec", "--", "true", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith(f"codemode: {in_the_way}")


def test_a_folder_that_is_no_package_is_not_in_the_way(tmp_path):
    for name in ("sandbox", "codemode"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.py").write_text(RAN)
    done = python(tmp_path, "-c", "from codemode import CodeMode; print(CodeMode.__name__)")
    assert done.stdout == "CodeMode\n", done.stderr


def test_an_attribute_error_while_a_name_is_imported_is_shown(tmp_path):
    (tmp_path / "msgspec.py").write_text("import os\nos.no_such_thing")
    (tmp_path / "orjson.py").write_text("import os\nos.no_such_thing")
    done = python(tmp_path, "-c", "from codemode import CodeMode")
    assert f'File "{tmp_path}/' in done.stderr
    assert "no_such_thing" in done.stderr.splitlines()[-1]


def test_an_unknown_name_is_still_an_attribute_error():
    import codemode

    assert not hasattr(codemode, "no_such_name")
