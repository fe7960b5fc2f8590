"""A report as JUnit XML, which CI systems show: a suite for each backend, and a case for each probe."""

import os
import platform
import re
from datetime import UTC, datetime
from importlib.metadata import version
from xml.etree import ElementTree

from codemode.verify.harness import Finding, Report

_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_TAGS = {"breached": "failure", "unchecked": "skipped"}


def junit(report: Report, policy: str, wrapper: str | None) -> bytes:
    """Each suite says what was probed, where and when, so that the file can stand as a record."""
    facts = {
        "codemode": version("codemode-sandbox"),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
        "uid": str(os.getuid()),
        "policy": policy,
        **({"wrapper": wrapper} if wrapper else {}),
    }
    root = ElementTree.Element("testsuites", _counts(report.probes), name="codemode verify")
    for backend in report.not_promised:
        findings = [finding for finding in report.probes if finding.backend == backend]
        suite = ElementTree.SubElement(root, "testsuite", _counts(findings), name=backend)
        properties = ElementTree.SubElement(suite, "properties")
        for name, value in facts.items():
            ElementTree.SubElement(properties, "property", name=name, value=_NOT_IN_XML.sub("\ufffd", value))
        for finding in findings:
            case = ElementTree.SubElement(suite, "testcase", classname=backend, name=finding.name)
            if tag := _TAGS.get(finding.status):
                ElementTree.SubElement(case, tag, message=_NOT_IN_XML.sub("\ufffd", finding.detail))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _counts(findings: list[Finding]) -> dict[str, str]:
    statuses = [finding.status for finding in findings]
    counts = {"tests": len(statuses), "failures": statuses.count("breached"), "errors": 0}
    return {name: str(count) for name, count in (counts | {"skipped": statuses.count("unchecked")}).items()}
