"""`codemode exec` at a terminal."""

import os
import pty
import select
import sys
import termios
from contextlib import suppress

import pytest


class Terminal:
    def __init__(self, arguments):
        self.pid, self.fd = pty.fork()
        if not self.pid:
            termios.tcsetwinsize(0, (31, 97))
            os.execv(
                sys.executable, [sys.executable, "-m", "codemode", "exec", "--timeout", "60", *arguments]
            )
        self.seen = b""

    def expect(self, text):
        while text not in self.seen:
            assert select.select([self.fd], [], [], 50)[0], self.seen
            self.seen += os.read(self.fd, 4096)

    def type(self, keys):
        os.write(self.fd, keys)

    def status(self):
        with suppress(OSError):
            while data := os.read(self.fd, 4096):
                self.seen += data
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


@pytest.fixture
def terminal(backend, project):
    opened = []

    def start(*command):
        opened.append(Terminal(["--backend", backend.name, "--cwd", str(project), "--", *command]))
        return opened[-1]

    yield start
    for each in opened:
        os.close(each.fd)


def test_python_prompts_hides_a_password_follows_the_size_and_takes_ctrl_c(terminal):
    python = terminal(sys.executable, "-q", "-I")
    python.expect(b">>> ")
    python.type(
        b"import getpass, os, time; print(os.get_terminal_size(), getpass.getpass('Wo' + 'rd:').upper())\r"
    )
    python.expect(b"Word:")
    python.type(b"hunter2\r")
    python.expect(b"columns=97, lines=31) HUNTER2")
    termios.tcsetwinsize(python.fd, (40, 120))
    python.type(b"any(os.get_terminal_size().lines == 40 or time.sleep(0.01) for _ in range(5000))\r")
    python.expect(b"True")
    python.type(b"print('sle' + 'eping'); time.sleep(50)\r")
    python.expect(b"sleeping")
    python.type(b"\x03")
    python.expect(b"KeyboardInterrupt")
    python.type(b"exit(5)\r")
    assert python.status() == 5
    assert b"hunter2" not in python.seen
    assert termios.tcgetattr(python.fd)[3] & termios.ICANON


def test_a_command_can_draw_but_cannot_type_or_make_the_terminal_answer(terminal):
    source = r"""
import fcntl, termios
print("\x1b[2J\x1b[31mdrawn\x1b[6n\x1b]52;c;aGk=\x07\x1b[c\x1b[21t" + "." * 20000 + "end")
fcntl.ioctl(0, termios.TIOCSTI, b"!")
"""
    command = terminal(sys.executable, "-c", source)
    assert command.status() == 1
    assert command.seen.startswith(b"\x1b[2J\x1b[31mdrawn" + b"." * 20000 + b"end")
    assert b"PermissionError" in command.seen
