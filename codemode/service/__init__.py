"""Servers: the same runs, offered to other programs."""
