"""Reading a ledger, and resuming from it. The bytes are tried as they are, and with checksums that fit."""

import hashlib
import json
from contextlib import contextmanager

import codemode.runtime.rendering  # noqa: F401
from codemode.runtime.result import ledger
from tests.security.puppet import MESSAGES, Theatre

DONE = b'{"type":"done","id":1}\n'
SPEECH = b"".join(message + b"\n" for message in MESSAGES[:2])
HEAD = {"language": "python", "script": ledger.digest("pass"), "unfinished": True}
ECHO = {
    "id": 1,
    "tool": "echo",
    "arguments": '{"v":[1,2.5,null,"\u00e9"]}',
    "began": 1,
    "ended": 2,
    "turn": 1,
}
ADD = {"id": 2, "tool": "add", "arguments": '{"a":1,"b":2}', "began": 3}
OUTCOMES = [
    {"status": "ok", "result": '{"a":[1]}', "took_effect": True, "images": [["image/png", "AA=="]]},
    {"status": "error", "error": "it broke", "raised": '{"type":"ValueError","message":"it broke"}'},
    {"status": "unknown", "was_dropped": True, "rewritten": "00"},
    {"status": "pending", "pause_id": "a"},
]


def seeds():
    for outcome in OUTCOMES:
        first = {"head": HEAD, "entries": [ECHO | outcome]}
        bodies = "\n".join(map(json.dumps, [first, {"entries": [ADD | outcome]}])).encode()
        yield from (bodies, with_checksums(bodies).encode())


def with_checksums(bodies):
    """As docs/pausing.md describes the format. Only the first line is taken to have a head."""
    text, checksum = "", ""
    for body in bodies.decode("latin-1").split("\n"):
        checksum = hashlib.sha256((checksum + body).encode()).hexdigest()
        text += f'{{"codemode_ledger":1,"sha256":"{checksum}","body":{body}}}\n'
    return text


@contextmanager
def target():
    def check(data):
        for text in (data.decode(errors="surrogateescape"), with_checksums(data)):
            try:
                saved = ledger.read(text)
                result = theatre.play(SPEECH, DONE, resume=text)
            except ledger.BadLedger:
                continue
            again = ledger.read(saved.text())
            assert again.saved_entries() == saved.saved_entries(), "saving it again changes it"
            ledger.read(result.ledger)

    with Theatre() as theatre:
        yield check
