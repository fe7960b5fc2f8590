"""What a large catalogue costs: the description's size, a search, and the start of a run.

Give it files that hold `tools/list` replies, and it repeats their tools up to 2,000. Without any, it makes
tools up.
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

from codemode import CodeMode, Tool
from codemode.tools.description import BUDGET, count_tokens
from codemode.tools.search import Index

LARGE = 2000
QUERIES = ["list the open pull requests of a repository", "read a file", "create issue", "delete comments"]


def made_up():
    verbs = ["list", "read", "create", "update", "delete", "search"]
    nouns = ["file", "issue", "comment", "pull_request", "repository", "label", "branch", "release"]
    schema = {"properties": {"owner": {"type": "string", "description": "The owner of the repository"}}}
    for verb, noun in itertools.product(verbs, nouns):
        yield {
            "name": f"{verb}_{noun}",
            "description": f"{verb} a {noun} of a repository",
            "inputSchema": schema,
        }


def listed(files):
    for file in files:
        for tool in json.loads(file.read_text(encoding="utf-8-sig"))["tools"]:
            yield {**tool, "name": f"{file.stem}.{tool['name']}"}


def repeated(listing, count):
    return [
        Tool(
            name=f"copy{n // len(listing)}_{tool['name']}",
            description=tool.get("description", ""),
            input_schema=tool["inputSchema"],
            handler=dict,
            output_schema=tool.get("outputSchema"),
        )
        for n, tool in zip(range(count), itertools.cycle(listing))
    ]


def milliseconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()
    listing = list(listed(options.files) if options.files else made_up())
    large = repeated(listing, LARGE)

    for count in (len(listing), LARGE):
        with CodeMode(large[:count]) as cm:
            print(
                f"description, {count:,} tools: {count_tokens(cm.tool().description):,} of {BUDGET:,} tokens"
            )

    print(f"indexing {LARGE:,} tools, once: {milliseconds(Index, large):.0f} ms")
    index = Index(large)
    slowest = max(
        statistics.median(milliseconds(index.search, query) for _ in range(20)) for query in QUERIES
    )
    print(f"slowest search of {LARGE:,} tools: {slowest:.2f} ms")

    with CodeMode(large[:2]) as few, CodeMode(large) as many:
        times = {few: [], many: []}
        for _, cm in itertools.product(range(options.runs), times):
            time.sleep(0.01)  # lets a spare worker be made, as between a model's turns
            times[cm].append(milliseconds(cm.run_sync, "1"))
        with_few, with_many = map(statistics.median, times.values())
    print(f"a run with 2 tools: {with_few:.2f} ms")
    print(f"a run with {LARGE:,} tools: {with_many:.2f} ms ({with_many / with_few - 1:+.0%})")


if __name__ == "__main__":
    main()
