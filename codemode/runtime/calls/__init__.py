"""Answers a worker's requests: calls to tools, and to helpers."""
