"""What a check finds, and the report that gathers it."""

import textwrap
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from marlkit.core.errors import MarlkitError, unknown_name
from marlkit.core.results import Result

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding(Result):
    topic: str
    status: Status
    """Only "failed" fails the check. A warning is something that may be meant."""
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Check(Result):
    subject: str
    passed: bool
    findings: tuple[Finding, ...]

    def __getitem__(self, topic: str) -> Finding:
        by_topic = {finding.topic: finding for finding in self.findings}
        if topic not in by_topic:
            raise unknown_name("topic", str(topic), by_topic)
        return by_topic[topic]

    def topics(self, status: Status) -> list[str]:
        return [finding.topic for finding in self.findings if finding.status == status]

    def summary(self) -> str:
        lines, width = [], max(len(finding.topic) for finding in self.findings)
        for finding in self.findings:
            status = finding.status.upper() if finding.status == "failed" else finding.status
            start = f"{finding.topic:{width}}  {status:7}  "
            indent = " " * len(start)
            lines += _wrapped(finding.detail, start, indent)
            if finding.fix:
                lines += _wrapped(f"Fix: {finding.fix}", indent, indent)
        verdict = "passed" if self.passed else f"failed: {', '.join(self.topics('failed'))}"
        if warned := self.topics("warning"):
            verdict += f". Look at the warnings: {', '.join(warned)}"
        return "\n".join([*lines, "", f"{self.subject} {verdict}."])


def _wrapped(text: str, start: str, indent: str) -> list[str]:
    return textwrap.TextWrapper(100, start, indent, break_on_hyphens=False).wrap(text)


def none_failed(findings: Sequence[Finding]) -> bool:
    return all(finding.status != "failed" for finding in findings)


def skipped_after(failure: Finding, topics: Sequence[str]) -> list[Finding]:
    return [Finding(topic, "skipped", f"Repair `{failure.topic}` first.") for topic in topics]


def attempt(topic: str, test: Callable[[], str], fix: str) -> Finding:
    """`test` says what it saw, or raises."""
    try:
        return Finding(topic, "ok", test())
    except Exception as error:
        return Finding(topic, "failed", explain(error), fix)


def explain(error: Exception) -> str:
    """marlkit's errors name their cause. Any other gets its type, and where it was raised."""
    if isinstance(error, MarlkitError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(place.filename).name}, line {place.lineno}"
    return f"{type(error).__name__} in {place.name} ({where}): {error}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
