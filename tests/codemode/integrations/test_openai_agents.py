import asyncio
import base64
import re

import agents
import pytest
from agents import Agent, RunConfig, RunContextWrapper, Runner, ToolGuardrailFunctionOutput, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from codemode import CodeMode
from codemode.integrations.openai_agents import codemode_tools
from tests.codemode.pictures import PNG

agents.set_trace_processors([])
agents.set_tracing_disabled(True)


def run(tools, script, context=None, hooks=None, **arguments):
    call = function_call("codemode", {"script": script, **arguments}, call_id="call_0")
    agent = Agent(
        "shop", model=ScriptedModel([[call], [assistant_message("done")]]), tools=tools, hooks=hooks
    )
    result = asyncio.run(
        Runner.run(agent, "go", context=context, run_config=RunConfig(tracing_disabled=True))
    )
    return result.new_items[1]


@pytest.fixture
def made():
    return []


@pytest.fixture
def charge(made):
    @function_tool
    def charge(ctx: RunContextWrapper, cents: int, note: str | None = None, times: int = 1) -> dict[str, int]:
        """Charges the card."""
        if cents < 0:
            raise ValueError("the secret is 7")
        made.append((ctx.context, cents, note))
        return {"paid": cents * times}

    return charge


def test_a_script_gets_values_and_its_tools_get_the_context_defaults_and_hooks(mode, charge, made):
    class Hooks(agents.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            made.append(tool.name)

    [tool] = codemode_tools([charge], mode)
    assert "times: int = 1" in tool.description and "-> dict[str, int]" in tool.description
    assert run([tool], "tools.charge(5)['paid'] + 1", "ann", Hooks()).output == "6"
    assert made == [("ann", 5, None), "charge", "codemode"]
    assert "cents" in run([tool], "tools.charge('five')").output
    assert "Nothing was run" in run([tool], "tools.charge(5)", extra=1).output and len(made) == 3


def test_a_failure_is_an_exception_that_says_no_more_than_the_sdk_would(mode, charge):
    @function_tool(timeout=0.01)
    async def hang() -> str:
        await asyncio.sleep(30)

    @function_tool(failure_error_function=None)
    def fatal() -> str:
        raise KeyError("gone")

    tools = codemode_tools([charge, hang, fatal], mode)
    failed = run(tools, "tools.charge(-1)").output
    assert "RuntimeError: An error occurred" in failed and "secret" not in failed
    assert re.search("TimeoutError.*may or may not", run(tools, "tools.hang()").output, re.S)
    with pytest.raises(agents.UserError, match="gone"):
        run(tools, "try: tools.fatal()\nexcept Exception: pass")


def test_guardrails_apply_and_no_script_can_catch_a_tripwire(mode, charge, made):
    @agents.tool_input_guardrail
    def limit(data):
        if "999" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.raise_exception()
        if "99" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.reject_content("too much")
        return ToolGuardrailFunctionOutput.allow()

    @agents.tool_output_guardrail
    def hide(data):
        if data.output == {"paid": 42}:
            return ToolGuardrailFunctionOutput.reject_content("hidden")
        return ToolGuardrailFunctionOutput.allow()

    charge.tool_input_guardrails, charge.tool_output_guardrails = [limit], [hide]
    tools = codemode_tools([charge], mode)
    assert "too much" in run(tools, "tools.charge(1); tools.charge(99)").output
    hidden = run(tools, "tools.charge(21, times=2)").output
    assert "hidden" in hidden and '"paid"' not in hidden and '"resume"' in hidden
    with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
        run(tools, "try: tools.charge(999)\nexcept Exception: pass\ntools.charge(2)")
    assert [cents for _, cents, _ in made] == [1, 21]


def test_tools_that_the_runner_must_see_stay_direct(mode, charge):
    def close() -> None: ...

    direct = [
        function_tool(close, needs_approval=True),
        function_tool(close, name_override="admin", is_enabled=lambda context, agent: False),
        Agent("helper").as_tool("helper", "Helps."),
    ]
    tools = codemode_tools([charge, *direct, search := agents.WebSearchTool()], mode)
    assert tools[1:] == [*direct, search]
    assert "no tool named" in run(tools[:1], "tools.close()").output
    with pytest.raises(ValueError, match="close stays a direct tool"):
        codemode_tools([charge, *direct], CodeMode(deny=["close"]))


def test_a_fixed_script_charges_once(mode, charge, made):
    tools = codemode_tools([charge], mode)
    resume = re.search(r'"resume": "(\w+)"', run(tools, "tools.charge(5); prnt(1)").output)[1]
    assert run(tools, "tools.charge(5); print(1)", resume=resume).output.startswith("1\n")
    assert len(made) == 1


def test_sessions_files_images_and_events(file_mode):
    @function_tool
    def photo() -> agents.ToolOutputImage:
        return agents.ToolOutputImage(image_url=f"data:image/png;base64,{base64.b64encode(PNG).decode()}")

    events = []
    tools = codemode_tools(
        [photo],
        file_mode,
        sessions=lambda ctx: ctx.context,
        files=lambda ctx: {"in.txt": ctx.context},
        on_event=lambda ctx, event: events.append(event["type"]),
    )
    shown = run(tools, "name = open('in.txt').read(); tools.photo(); print(1)", "ann").output
    assert base64.b64decode(shown[1].image_url.partition(",")[2]) == PNG
    assert events[:3] == ["call_started", "call_ended", "output"]
    assert run(tools, "open('out', 'w').write(name)", "ann").custom_data == {"files": {"out": "YW5u"}}
    assert "NameError" in run(tools, "name", "bob").output
