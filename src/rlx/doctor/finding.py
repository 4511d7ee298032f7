"""What a check found."""

from dataclasses import dataclass, field
from typing import Any, Literal

# "absent" is for a part that only some runs need, and that is not installed.
Status = Literal["ok", "absent", "warning", "failed"]

REPORT_IT = "Run the doctor again on an idle machine. If this fails again, report it with the JSON file."


@dataclass(frozen=True)
class Finding:
    """A finding is the result of one check, and one row of the doctor's table."""

    status: Status
    summary: str
    remedy: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # figures and output, for the JSON file

    @classmethod
    def of_error(cls, status: Status, error: Exception) -> "Finding":
        """Return the finding for an error of rlx, whose message names the cause in its first line and the remedy after
        it.
        """
        summary, _, remedy = str(error).partition("\n")
        if not remedy:
            summary, _, remedy = summary.partition(". ")
        return cls(status, summary, remedy)

    @classmethod
    def of_limit(cls, what: str, figures: dict[str, float], limit: float) -> "Finding":
        """Return the finding for errors against a plain computation. One that is not a number fails."""
        summary = f"{what}: " + ", ".join(f"{name} {value:.1e}" for name, value in figures.items())
        if all(value < limit for value in figures.values()):
            return cls("ok", summary, details=figures)
        remedy = "Do not train on this device. Try another GPU, and the version of torch that `make install` takes. "
        return cls("failed", f"{summary}; the limit is {limit:g}", remedy + REPORT_IT, figures)
