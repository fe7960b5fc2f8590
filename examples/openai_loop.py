"""An agent loop on the OpenAI SDK. Needs `pip install openai` and OPENAI_API_KEY.

python examples/openai_loop.py MODEL "Which module of the standard library is imported most?"

It uses Chat Completions, so OPENAI_BASE_URL can point it at any compatible server.
"""

import sys

from openai import OpenAI
from stdlib_tools import list_modules, read_module

from codemode import CodeMode

MAX_TURNS = 20


def ask(model: str, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    with OpenAI() as client, CodeMode([list_modules, read_module]) as cm, cm.session() as session:
        tool = session.tool()
        for _ in range(MAX_TURNS):
            completion = client.chat.completions.create(model=model, tools=[tool.openai()], messages=messages)
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return reply.content or ""
            results = {call.id: tool.call_sync(call.function.arguments) for call in reply.tool_calls}
            messages += [reply, *tool.openai_messages(results)]
    raise RuntimeError(f"no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(ask(*sys.argv[1:]))
