"""Ranked search over tools: BM25 on names, descriptions, parameters and results, in any language."""

import heapq
import math
import re
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice

from codemode.tools.tool import Tool

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul do not set words apart, so pairs of characters stand in.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
)
# `\w` leaves out the vowel signs of Indic scripts.
_WORDS = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0980-\u0dff])+)")
_CAMEL_HUMP = re.compile("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ACCENTS = re.compile("[\u0300-\u036f\u064b-\u0652]")
_ENDING = re.compile("(?<=...)(?:ies|ied|ing|ed|es|e|y|(?<!s)s)$")

# For a tool's name, its description, its parameters and its result.
_FIELD_WEIGHTS = (3.0, 1.0, 0.4, 0.3)
_MOST_SCHEMA_PARTS = 2000
_SATURATION = 1.2
_LENGTH_PENALTY = 0.6
_SHORTEST_PREFIX = 4
_RELATIVES = 16
# The search runs on the host, and a script chooses the query.
_QUERY_CHARACTERS = 1000
_QUERY_TERMS = 64


class Index:
    """The words of `tools`, counted once so that each search is quick."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = list(tools)
        self._named: dict[str, list[int]] = defaultdict(list)
        frequencies: dict[str, dict[int, float]] = defaultdict(dict)
        documents = [[Counter(_terms(text)) for text in _fields(tool)] for tool in self._tools]
        averages = [
            sum(map(Counter.total, field)) / len(documents) or 1 for field in zip(*documents, strict=True)
        ]
        for position, (tool, fields) in enumerate(zip(self._tools, documents, strict=True)):
            for name in {tool.name, tool.name.rpartition(".")[2]}:
                self._named[name.casefold()].append(position)
            for counts, weight, average in zip(fields, _FIELD_WEIGHTS, averages, strict=True):
                scale = weight / (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * counts.total() / average)
                for term, count in counts.items():
                    found = frequencies[term]
                    found[position] = found.get(position, 0) + count * scale
        self._scores = {term: _bm25(found, len(documents)) for term, found in frequencies.items()}
        self._vocabulary = sorted(self._scores)

    def search(self, query: str, limit: int = 8) -> list[Tool]:
        """The best matches, best first. A tool's exact name always wins; an empty query lists tools."""
        query = query[:_QUERY_CHARACTERS].strip()
        if not query:
            return self._tools[: max(limit, 0)]
        totals: dict[int, float] = defaultdict(float)
        for term in list(dict.fromkeys(_terms(query)))[:_QUERY_TERMS]:
            best = dict(self._scores.get(term, {}))
            for relative, likeness in self._relatives(term):
                for position, score in self._scores[relative].items():
                    best.setdefault(position, score * likeness)
            for position, score in best.items():
                totals[position] += score
        for position in self._named.get(query.casefold().removeprefix("tools."), ()):
            totals[position] = math.inf
        ranked = heapq.nsmallest(limit, totals, key=lambda position: (-totals[position], position))
        return [self._tools[position] for position in ranked]

    def _relatives(self, term: str) -> Iterator[tuple[str, float]]:
        """Words that begin alike, which covers abbreviations and most languages' inflections."""
        prefix = term[: max(_SHORTEST_PREFIX, len(term) - 3)]
        if len(prefix) < _SHORTEST_PREFIX - 1:
            return
        start = bisect_left(self._vocabulary, prefix)
        for word in self._vocabulary[start : start + _RELATIVES]:
            if word != term and word.startswith(prefix):
                yield word, 0.6 * len(prefix) / max(len(word), len(term))


def _bm25(frequencies: dict[int, float], tools: int) -> dict[int, float]:
    rarity = math.log(1 + (tools - len(frequencies) + 0.5) / (len(frequencies) + 0.5))
    return {position: rarity * count / (count + _SATURATION) for position, count in frequencies.items()}


def _fields(tool: Tool) -> tuple[str, str, str, str]:
    return tool.name, tool.description or "", _words_of(tool.input_schema), _words_of(tool.output_schema)


def _words_of(schema: object) -> str:
    """The keys that a schema lists at any depth, with their descriptions and their choices."""
    words: list[object] = []
    parts = [schema]
    for part in islice(parts, _MOST_SCHEMA_PARTS):  # The list grows as it is read.
        if isinstance(part, list):
            parts += part
        elif isinstance(part, Mapping):
            for keyword, value in part.items():
                if keyword == "properties" and isinstance(value, Mapping):
                    words += (name for name in value if name != "_text")
                    parts += value.values()
                elif keyword in ("description", "enum"):
                    words.append(value)
                elif isinstance(value, list | Mapping):
                    parts.append(value)
    return " ".join(map(str, words))


def _terms(text: str) -> Iterator[str]:
    for chunk in text.split():
        yield from _chunk_terms(chunk)


@lru_cache(maxsize=8192)
def _chunk_terms(chunk: str) -> tuple[str, ...]:
    plain = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", chunk)))
    terms: list[str] = []
    for run, word in _WORDS.findall(plain):
        terms += [*run, *(run[start : start + 2] for start in range(len(run) - 1))]
        if word:
            # "GitHub" is found as "github", and "listIssues" as "list issues".
            parts = dict.fromkeys([word, *_CAMEL_HUMP.split(word)])
            terms += [_ENDING.sub("", part.casefold()) for part in parts]
    return tuple(terms)
