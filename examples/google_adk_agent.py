"""An agent on Google's Agent Development Kit. Needs `pip install google-adk` and GOOGLE_API_KEY.

python examples/google_adk_agent.py MODEL "Which module of the standard library is imported most?"
"""

import asyncio
import sys

from google.adk import Agent
from google.adk.models import BaseLlm
from google.adk.runners import InMemoryRunner
from stdlib_tools import list_modules, read_module

from codemode import CodeMode


async def ask(model: str | BaseLlm, question: str) -> str:
    async with CodeMode([list_modules, read_module]) as cm, cm.session() as session:
        tool = session.tool()

        async def codemode(script: str, resume: str = "") -> dict[str, str]:
            result = await tool.call({"script": script, "resume": resume})
            return {"output" if result.ok else "error": result.text}

        codemode.__doc__ = tool.description  # ADK describes a function by its docstring.
        async with InMemoryRunner(Agent(name="assistant", model=model, tools=[codemode])) as runner:
            events = await runner.run_debug(question, quiet=True)
    return "".join(part.text or "" for part in events[-1].content.parts)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(asyncio.run(ask(*sys.argv[1:])))
