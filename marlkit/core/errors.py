"""The error for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches


class MarlkitError(ValueError):
    """Bad input. The message is one line that names the cause and, if there is one, the fix."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> MarlkitError:
    """The error for a name that is not among `known`, with the nearest one as a suggestion."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    close = get_close_matches(name.lower(), by_lower_case, n=1)
    if close:
        return MarlkitError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[close[0]]!r}?")
    choices = ", ".join(by_lower_case.values()) or "none"
    return MarlkitError(f"Unknown {kind} {name!r}. The choices are: {choices}.")
