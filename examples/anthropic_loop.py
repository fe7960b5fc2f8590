"""An agent loop on the Anthropic SDK. Needs `pip install anthropic` and ANTHROPIC_API_KEY.

python examples/anthropic_loop.py MODEL "Which module of the standard library is imported most?"
"""

import sys

from anthropic import Anthropic
from stdlib_tools import list_modules, read_module

from codemode import CodeMode

MAX_TURNS = 20


def ask(model: str, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    with Anthropic() as client, CodeMode([list_modules, read_module]) as cm, cm.session() as session:
        tool = session.tool()
        for _ in range(MAX_TURNS):
            reply = client.messages.create(
                model=model, max_tokens=4096, tools=[tool.anthropic()], messages=messages
            )
            if reply.stop_reason != "tool_use":
                return "".join(block.text for block in reply.content if block.type == "text")
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [tool.anthropic_result(call.id, tool.call_sync(call.input)) for call in calls]
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": results},
            ]
    raise RuntimeError(f"no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(ask(*sys.argv[1:]))
