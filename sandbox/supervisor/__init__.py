"""The supervisor: one process for each host program, which starts its sandboxes and enforces their limits.

It has an interpreter of its own, so limits hold while the host holds the GIL or is stopped. Everything here
but `client` runs in it, and imports as little as it can, since the first sandbox waits for that. The host
borrows the meter and the table, to take a last reading when a worker says that it has finished.
"""
