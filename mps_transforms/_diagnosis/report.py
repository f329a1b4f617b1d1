"""`Report`, which `diagnose` returns, and the `Finding`s in it. Both show as text, and in a notebook as HTML."""

from __future__ import annotations

import dataclasses
import html
import textwrap
from collections.abc import Iterable

SEE_TRACEBACK = "raise finding.error  # Its traceback shows the line to mend."
"""The repair of a finding whose cause is unknown."""

_LINE_WIDTH = 100
_MAX_ERROR_LENGTH = 500


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault in an env, a policy or a replay buffer.

    Attributes:
        kind: A fixed name for the sort of fault, such as `"float64"`.
        where: The keys or attributes at fault.
        cause: What goes wrong, and why.
        repair: Code that fixes the fault, in which `env`, `policy` and `replay_buffer` are the arguments of `diagnose`.
        error: The original exception, if there was one.
    """

    kind: str
    where: str
    cause: str
    repair: str
    error: Exception | None = None

    def __str__(self) -> str:
        parts = [textwrap.fill(self.cause, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)]
        if self.error is not None:
            parts.append(f"Error: {_error_summary(self.error)}")
        parts.append(f"Repair:\n{textwrap.indent(self.repair, '    ')}")
        return f"[{self.kind}] {self.where}\n" + textwrap.indent("\n".join(parts), "   ")


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `diagnose`. Print it, or let a notebook show it.

    Attributes:
        findings: The faults. A fault comes before any others that it may have caused.
        path: A sentence on whether `make_collector` would use its own faster loop (the lean path) or TorchRL's loop
            for this env and policy, and why. It is empty if the env fails.
        advice: What works, but makes a learner synchronise with the GPU needlessly. Advice doesn't affect `ok`.
        switch: Sentences on whether `mps_transforms.install()`, which patches TorchRL, would change how the env, its
            collector and the buffer run on `mps`, and why.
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
        findings = [f"{number}. {finding}" for number, finding in enumerate(self.findings, start=1)]
        advice = [f"For speed: {finding}" for finding in self.advice]
        paragraphs = [self._title(), *findings, self.path, "\n".join(self.switch), *advice]
        return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)

    def _repr_html_(self) -> str:
        findings = "".join(f"<li>{_as_html(finding)}</li>" for finding in self.findings)
        sentences = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in (self.path, *self.switch) if sentence)
        advice = "".join(f"<div>For speed: {_as_html(finding)}</div>" for finding in self.advice)
        return f"<div><p><b>{self._title()}</b></p><ol>{findings}</ol>{sentences}{advice}</div>"

    def _title(self) -> str:
        if self.ok:
            return "No findings."
        return "1 finding" if len(self.findings) == 1 else f"{len(self.findings)} findings"


def listed(keys: Iterable[object]) -> str:
    """Join `keys` with commas, as they are written in code, and without duplicates."""
    return ", ".join(dict.fromkeys(repr(key) for key in keys))


def _as_html(finding: Finding) -> str:
    kind, where, cause, repair = map(html.escape, (finding.kind, finding.where, finding.cause, finding.repair))
    error = "" if finding.error is None else f"<p>Error: <samp>{html.escape(_error_summary(finding.error))}</samp></p>"
    return f"<b>{kind}</b> <code>{where}</code><p>{cause}</p>{error}Repair:<pre>{repair}</pre>"


def _error_summary(error: Exception) -> str:
    """Put the type and the message of `error` on one line, and cut a long message short."""
    message = " ".join(str(error).split())
    if len(message) > _MAX_ERROR_LENGTH:
        message = message[:_MAX_ERROR_LENGTH] + "..."
    return f"{type(error).__name__}: {message}"
