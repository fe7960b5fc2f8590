"""Serves `create_app` as another program would. The argument is `fastapi` or `hypercorn`."""

import os
import socket
import sys
from functools import partial

from codemode import CodeMode
from codemode.service.http import Bounds, create_app


def double(n: int) -> int:
    return 2 * n


def mounted_in_fastapi(app, listener):
    import uvicorn
    from fastapi import FastAPI

    outer = FastAPI()
    outer.mount("/sandbox", app)
    uvicorn.Server(uvicorn.Config(outer, loop="asyncio", log_level="warning")).run([listener])


def on_hypercorn_with_trio(app, listener):
    import hypercorn.trio
    import trio

    config = hypercorn.Config.from_mapping(bind=[f"fd://{listener.detach()}"], loglevel="warning")
    trio.run(partial(hypercorn.trio.serve, app, config))


if __name__ == "__main__":
    serve, path = {"fastapi": (mounted_in_fastapi, "/sandbox"), "hypercorn": (on_hypercorn_with_trio, "")}[
        sys.argv[1]
    ]
    bounds = Bounds(max_body=100_000, read_timeout=1, session_timeout=2)
    with CodeMode([double], policy="data") as cm, socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}{path}", file=sys.stderr, flush=True)
        serve(create_app(cm, token=os.environ["CODEMODE_TOKEN"], bounds=bounds), listener)
