"""Our trusted code inside a sandbox: the init of every backend but bubblewrap, and the fork server.

It runs in an interpreter of its own, as a top-level package. So it imports only itself and the standard
library, and as little of that as it can: every import is added to the start of each sandbox.
"""
