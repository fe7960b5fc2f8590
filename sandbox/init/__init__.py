"""The first process of an `unshare`, `landlock` or `sandbox-exec` sandbox. It is trusted.

It runs in an interpreter of its own, as the top-level package `init`. So it imports only itself and the
standard library, and as little of that as it can: every import is added to the start of each sandbox.
"""
