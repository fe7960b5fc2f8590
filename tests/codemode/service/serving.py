"""Starts `codemode serve`, and speaks to it."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2 as httpx
from prometheus_client.parser import text_string_to_metric_families

from codemode.verify.scene import soon

TOKEN = "the-token-of-these-tests"
AUTH = {"Authorization": f"Bearer {TOKEN}"}
SERVE = [sys.executable, "-m", "codemode", "serve", "--port", "0"]
NAP = "import time\nprint('asleep', flush=True)\ntime.sleep(60)"
ASK = {"name": "ask", "input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}


class Server(httpx.Client):
    def __init__(self, process):
        self.process, self.said = process, ""
        while not (found := re.search(r"http://\S+", self.said)):
            line = process.stderr.readline()
            assert line, self.said
            self.said += line
        self.url = found[0]
        super().__init__(base_url=self.url, headers=AUTH, timeout=30, trust_env=False)

    def run(self, script, **fields):
        return self.post("/v1/run", json={"script": script, **fields})

    def session(self):
        return self.post("/v1/sessions").json()["id"]

    @contextmanager
    def lines(self, script, **fields):
        with self.stream("POST", "/v1/run", json={"script": script, "stream": True, **fields}) as response:
            assert response.status_code == 200
            yield map(json.loads, response.iter_lines())

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    def peak_memory(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

    def connect(self):
        return socket.create_connection(("127.0.0.1", urlsplit(self.url).port), timeout=20)


@contextmanager
def serving(*flags, token=TOKEN, command=SERVE):
    env = {name: value for name, value in os.environ.items() if name != "CODEMODE_TOKEN"}
    env |= {"CODEMODE_TOKEN": token} if token else {}
    with subprocess.Popen([*command, *flags], env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            with Server(process) as server:
                yield server
        finally:
            process.kill()


def eventually(condition):
    assert soon(condition, 20)


def first(kind, lines):
    return next(line for line in lines if line["type"] == kind)


def mcp_call(script):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "codemode", "arguments": {"script": script}, "_meta": meta}
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "codemode"}
    return {
        "json": {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params},
        "headers": {**headers, "Accept": "application/json, text/event-stream"},
    }


def head(length, token=TOKEN, url=""):
    lines = [
        f"POST {urlsplit(url).path}/v1/run HTTP/1.1",
        "Host: x",
        f"Authorization: Bearer {token}",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, "", ""]).encode()
