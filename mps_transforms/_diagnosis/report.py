"""What `diagnose` returns, and how it reads in a terminal and in a notebook."""

from __future__ import annotations

import dataclasses
import html
import textwrap
from collections.abc import Iterable

SEE_TRACEBACK = "raise finding.error  # Its traceback shows the line to mend."

_WIDTH = 100
_ERROR_CHARACTERS = 500


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        kind: A fixed name for the sort of fault, such as `"float64"`.
        where: The keys or attributes at fault.
        cause: What goes wrong, and why.
        repair: Code that mends it, in which `env`, `policy` and `replay_buffer` are the arguments of `diagnose`.
        error: The original exception, if there was one.
    """

    kind: str
    where: str
    cause: str
    repair: str
    error: Exception | None = None

    def __str__(self) -> str:
        parts = [textwrap.fill(self.cause, _WIDTH, break_long_words=False, break_on_hyphens=False)]
        if self.error is not None:
            parts.append(f"Error: {_summary(self.error)}")
        parts.append(f"Repair:\n{textwrap.indent(self.repair, '    ')}")
        return f"[{self.kind}] {self.where}\n" + textwrap.indent("\n".join(parts), "   ")


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `diagnose`. Print it, or let a notebook show it.

    Attributes:
        findings: The faults, each cause before its consequences.
        path: Which loop `make_collector` takes for the env and the policy, and why. Empty if the env fails.
        advice: What works, but makes a learner on the device wait. It leaves `ok` as it is.
        switch: Whether the switch takes the env, its collector and the buffer over on `mps`, and why.
    """

    findings: list[Finding]
    path: str = ""
    advice: list[Finding] = dataclasses.field(default_factory=list)
    switch: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __repr__(self) -> str:
        numbered = (f"{number}. {each}" for number, each in enumerate(self.findings, 1))
        advice = (f"For speed: {each}" for each in self.advice)
        return "\n\n".join(filter(None, [self._title(), *numbered, self.path, "\n".join(self.switch), *advice]))

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{_as_html(each)}</li>" for each in self.findings)
        path = "".join(f"<p>{html.escape(line)}</p>" for line in (self.path, *self.switch) if line)
        advice = "".join(f"<div>For speed: {_as_html(each)}</div>" for each in self.advice)
        return f"<div><p><b>{self._title()}</b></p><ol>{items}</ol>{path}{advice}</div>"

    def _title(self) -> str:
        return {0: "No findings.", 1: "1 finding"}.get(len(self.findings), f"{len(self.findings)} findings")


def listed(keys: Iterable[object]) -> str:
    """`keys` as they are written in code, each once."""
    return ", ".join(dict.fromkeys(map(repr, keys)))


def _as_html(finding: Finding) -> str:
    kind, where, cause, repair = map(html.escape, (finding.kind, finding.where, finding.cause, finding.repair))
    error = "" if finding.error is None else f"<p>Error: <samp>{html.escape(_summary(finding.error))}</samp></p>"
    return f"<b>{kind}</b> <code>{where}</code><p>{cause}</p>{error}Repair:<pre>{repair}</pre>"


def _summary(error: Exception) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:_ERROR_CHARACTERS]}{'...' if text[_ERROR_CHARACTERS:] else ''}"
