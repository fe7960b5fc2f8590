import json

import pytest

from codemode.cli import main

SOURCE = '''
def list_orders(limit: int = 5) -> list[int]:
    """Lists recent orders."""

def refund(order: int) -> None:
    """Pays money back.\x1b[2J"""
'''


@pytest.fixture
def show(tmp_path, capsys):
    (tmp_path / "shop.py").write_text(SOURCE)

    def show(*flags):
        assert main(["tools", "--tools", str(tmp_path / "shop.py"), *flags]) == 0
        return capsys.readouterr()

    return show


def test_it_prints_the_description_and_then_its_size(show):
    out, err = show()
    assert "async def list_orders(limit: int = 5) -> list[int]:" in out and "\x1b" not in out
    assert f"2 tools; the description is {len(out.encode()) - 1:,} bytes" in err
    assert json.loads(show("--json").out)["description"] == out[:-1]


def test_the_mode_comes_from_the_file_unless_a_flag_gives_it(show, tmp_path):
    (config := tmp_path / "codemode.toml").write_text('mode = "on"')
    assert show("--config", str(config)).out.endswith("tools: list_orders, refund\n")
    assert "async def refund" in show("--config", str(config), "--mode", "only").out


def test_a_budget_shrinks_it(show):
    assert len(show("--budget", "200").out) <= 701 < len(show().out)


def test_it_shows_what_a_search_finds_or_everything(show):
    assert show("--search", "money").out.count("async def") == 1
    assert show("--all").out.count("async def") == 2
