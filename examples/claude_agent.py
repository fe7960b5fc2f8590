"""An agent on the Claude Agent SDK. Needs `pip install claude-agent-sdk '.[mcp]'` and ANTHROPIC_API_KEY.

python examples/claude_agent.py MODEL "Which module of the standard library is imported most?"
"""

import asyncio
import sys

from claude_agent_sdk import ClaudeAgentOptions, ResultMessage, query
from stdlib_tools import list_modules, read_module

from codemode import CodeMode
from codemode.service.mcp import build_server


async def ask(model: str, question: str) -> str:
    async with CodeMode([list_modules, read_module]) as cm:
        options = ClaudeAgentOptions(
            model=model,
            mcp_servers={"sandbox": {"type": "sdk", "name": "sandbox", "instance": build_server(cm)}},
            allowed_tools=["mcp__sandbox__codemode"],
            tools=[],  # The SDK's own tools, such as Bash, would run outside the sandbox.
            setting_sources=[],
            strict_mcp_config=True,
        )
        messages = [message async for message in query(prompt=question, options=options)]
    return next(message.result or "" for message in messages if isinstance(message, ResultMessage))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(asyncio.run(ask(*sys.argv[1:])))
