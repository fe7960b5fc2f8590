"""The part that runs inside the sandbox. Standard library only, and as little of it as will do:
every module that a fork server holds makes each fork slower, so even `typing` is never imported."""
