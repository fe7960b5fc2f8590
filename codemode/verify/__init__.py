"""Proves the sandbox's guarantees on this machine, with probes that aim only at canaries of its own."""

from codemode.verify.harness import Finding, Report, verify, verify_wrapper
from codemode.verify.probes import PROBES

__all__ = ["PROBES", "Finding", "Report", "verify", "verify_wrapper"]
