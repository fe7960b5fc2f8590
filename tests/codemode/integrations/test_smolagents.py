import inspect
import os
from contextlib import closing

import PIL.Image
import pytest
from smolagents import ChatMessage, CodeAgent, Model, Tool, tool
from smolagents.local_python_executor import InterpreterError, LocalPythonExecutor

from codemode import CodeMode
from codemode.integrations.smolagents import CodeModeExecutor
from tests.corpus import shop_tools


class Scripted(Model):
    def __init__(self, *steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage("assistant", f"<code>\n{next(self.steps)}\n</code>")


def agent_for(mode, *steps, tools=(), **options):
    executor = CodeModeExecutor(mode)
    return CodeAgent(list(tools), Scripted(*steps), executor=executor, verbosity_level=-1, **options)


def as_tool(function):
    class Wrapped(Tool):
        name, description, output_type = function.__name__, "A tool.", "any"
        skip_forward_signature_validation = True
        forward = staticmethod(function)

    parameters = inspect.signature(function).parameters.values()
    Wrapped.inputs = {
        one.name: {"type": "any", "description": "", "nullable": one.default is not one.empty}
        for one in parameters
    }
    return Wrapped()


def test_the_corpus_gives_its_results(data_mode, corpus):
    for script, stdout, value in corpus:
        with agent_for(data_mode, script, "final_answer(0)", tools=map(as_tool, shop_tools.TOOLS)) as agent:
            agent.run("go")
        step = agent.memory.steps[1]
        assert (step.error, step.action_output) == (None, value)
        logs, _, calls = step.observations.partition("Last output")[0].partition("Tool calls:\n")
        assert logs == f"Execution logs:\n{stdout}"
        assert ("may or may not have taken effect" in calls) == ("flaky_lookup" in script)


def test_variables_last_and_tools_run_on_the_host_under_their_bare_names(mode):
    seen = []

    @tool
    def load(n: int) -> int:
        """Doubles.

        Args:
            n: a number
        """
        seen.append(os.getpid())
        return 2 * n

    steps = (
        "tools = load(start)",
        "import asyncio; await asyncio.sleep(0)\nfinal_answer({'answer': load(n=tools)})",
    )
    agent = agent_for(mode, *steps, tools=[load])
    assert agent.run("go", additional_args={"start": 5}) == {"answer": 20}
    assert seen == [os.getpid()] * 2 and agent.memory.steps[1].action_output == 10


@pytest.mark.parametrize("handler", ["except Exception", "except"])
def test_nothing_is_called_after_the_final_answer(mode, handler):
    calls = []

    def send():
        calls.append(1)

    step = f"send()\ntry: final_answer('first')\n{handler}: pass\nsend()\nfinal_answer('second')"
    assert agent_for(mode, step, tools=[as_tool(send)]).run("go") == "first" and calls == [1]


def test_a_failed_step_keeps_its_output_and_a_crash_is_explained(mode):
    steps = "x = 1; print('so far')\nopen('/etc/passwd')", "x", "import os; os.abort()", "final_answer(start)"
    agent = agent_for(mode, *steps)
    assert agent.run("go", additional_args={"start": 5}) == 5
    denied, kept, crashed, _ = agent.memory.steps[1:]
    assert "so far" in denied.observations and "line 2" in str(denied.error) and kept.action_output == 1
    assert "variables of earlier steps are gone" in str(crashed.error)


def test_a_managed_agent_is_a_function_and_may_share_the_mode(mode):
    helper = agent_for(mode, "final_answer('from below')", name="helper", description="Helps.")
    agent = agent_for(mode, "final_answer(helper(task='help'))", managed_agents=[helper])
    assert "from below" in agent.run("go")


def test_images_pass_through_and_a_variable_that_cannot_is_the_callers_error(mode):
    def draw():
        return PIL.Image.new("RGB", (3, 2))

    assert agent_for(mode, "final_answer(draw())", tools=[as_tool(draw)]).run("go").to_raw().size == (3, 2)
    with pytest.raises(TypeError, match="cannot be sent"):
        agent_for(mode).run("go", additional_args={"thing": object()})


def test_patterns_name_the_agents_tools():
    sent = []

    def send(to):
        sent.append(to)

    with CodeMode(ask=["send"], approve=lambda call: call.arguments["to"] == "a") as cm:
        agent = agent_for(cm, "send('a'); send('b')", "final_answer(0)", tools=[as_tool(send)])
        assert (agent.run("go"), sent) == (0, ["a"])


LAST_BLOCKS = [
    "x = 3\nif x > 2:\n    x * 2\nelse:\n    0",
    "if 0: 1\nelif 'é': 'é'; y = ('ü',\n 2)[0]  # a comment\n",
    "total = 0\nfor n in range(4):\n    total += n\n    print(total)",
    "seen = {'a': 1}\nfor key in 'aa':\n    if key:\n        seen[key] += 1",
    "for n in range(9):\n    n * n\n    if n == 3: break",
    "if True:\n    print('only')",
    "for n in []: n",
    "while False: 1",
]


def test_a_last_block_gives_what_smolagents_own_executor_gives(mode):
    own, ours = LocalPythonExecutor([]), CodeModeExecutor(mode)
    own.send_tools({})
    for step in LAST_BLOCKS:
        with pytest.raises(InterpreterError, match=r"line 3.*\n +n / 0\n"):
            ours("for n in [1]:\n    n\n    n / 0")
        expected, got = own(step), ours(step)
        assert (got.output, got.logs) == (expected.output, expected.logs), step
    ours.cleanup()


def test_with_pillow_a_script_makes_and_gets_real_images():
    def halve(pictures):
        return {"small": pictures[0].reduce(2)}

    made = "from PIL import Image\nfinal_answer(Image.new('RGB', (3, 2), 'red'))"
    passed = "final_answer(halve([photo.resize((8, 4))])['small'].rotate(90, expand=True))"
    with closing(CodeMode(packages=["PIL"])) as cm:
        assert agent_for(cm, made).run("go").to_raw().getpixel((2, 1)) == (255, 0, 0)
        agent = agent_for(cm, passed, tools=[as_tool(halve)])
        assert agent.run("go", additional_args={"photo": PIL.Image.new("L", (1, 1))}).to_raw().size == (2, 4)


def test_a_steps_logs_tell_of_work_that_it_dropped(mode):
    executor = CodeModeExecutor(mode)
    dropped = executor(
        "import asyncio\ntask = asyncio.create_task(asyncio.sleep(30))\nawait asyncio.sleep(0)\n1"
    )
    assert dropped.output == 1 and "was cancelled" in dropped.logs
    assert executor("print(1)").logs == "1\n"
    executor.cleanup()
