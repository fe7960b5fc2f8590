"""Threads, event loops and queues that know nothing of scripts."""
