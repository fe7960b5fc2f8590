"""Tools that belong to one user: those of a model's tool, and those of a session."""

import gc
import weakref
from contextlib import closing

import pytest

from codemode import CodeMode


class Cart:
    def __init__(self):
        self.items = []

    def add(self, item: str) -> int:
        """Puts an item in the cart."""
        self.items.append(item)
        return len(self.items)


def price(item: str) -> int:
    return 3


def coupon() -> str:
    return "half"


@pytest.fixture(scope="module")
def shop():
    with CodeMode([price]) as cm:
        yield cm


async def test_a_models_tool_has_its_users_tools_and_nobody_elses(shop):
    ada, bob = Cart(), Cart()
    for_ada, for_bob = shop.tool(tools=iter([ada.add])), shop.tool(tools=[bob.add])
    assert for_ada.call_sync({"script": "tools.add('tea'), tools.price('tea')"}).value == [1, 3]
    assert (await for_bob.call({"script": "tools.add(tools.coupon())"}, tools=[coupon])).ok
    assert for_ada.call_sync({"script": "tools.add('jam')"}).ok
    assert not shop.tool().call_sync({"script": "tools.add('eve')"}).ok
    assert (ada.items, bob.items) == (["tea", "jam"], ["half"])


async def test_a_session_has_its_users_tools_in_every_run_and_in_its_models_tool(shop):
    ada, bob = Cart(), Cart()
    with shop.session(tools=iter([ada.add])) as mine, shop.session(tools=[bob.add]) as yours:
        assert mine.run_sync("add = tools.add\nadd('tea'), tools.price('tea')").value == [1, 3]
        assert (await yours.run("tools.add(tools.coupon())", tools=[coupon])).ok
        assert not yours.run_sync("tools.coupon()").ok
        tool = mine.tool(tools=[coupon])
        assert "Puts an item" in tool.description and tool.call_sync({"script": "add(tools.coupon())"}).ok
        mine.reset()
        assert mine.run_sync("tools.add('jam')").ok
    assert not shop.run_sync("tools.add('eve')").ok
    assert (ada.items, bob.items) == (["tea", "half", "jam"], ["half"])


def test_they_pass_the_gate():
    cart = Cart()
    with closing(CodeMode(ask=["add"])) as cm, cm.session(tools=[cart.add]) as session:
        assert session.run_sync("tools.add('tea')").calls[0].status == "denied"
        assert cm.tool(tools=[cart.add]).call_sync({"script": "tools.add('tea')"}).calls[0].status == "denied"
        assert session.run_sync("tools.add('jam')", approve=lambda call: True).ok
    assert cart.items == ["jam"]


def test_it_describes_them(shop):
    tool = shop.tool(tools=[Cart().add])
    for text in (tool.description, tool.anthropic()["description"], tool.description_with([coupon])):
        assert "Puts an item" in text and "price(" in text
    assert "Puts an item" not in shop.tool().description


def test_they_decide_whether_it_is_read_only():
    cm = CodeMode()
    assert cm.tool().read_only and not cm.tool(tools=[Cart().add]).read_only


@pytest.mark.parametrize("owner", ["tool", "session"])
def test_a_clash_of_names_is_refused_at_once(shop, owner):
    with pytest.raises(ValueError, match="two tools are named 'price'"):
        getattr(shop, owner)(tools=[price])


def test_they_are_not_kept_once_their_user_has_gone(shop):
    cart = Cart()
    assert shop.tool(tools=[cart.add]).call_sync({"script": "tools.add('tea')"}).ok
    kept = weakref.ref(cart)
    del cart
    assert shop.run_sync("tools.price('tea')").ok
    gc.collect()
    assert kept() is None
