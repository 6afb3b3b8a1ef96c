"""Text that is safe to print to a terminal."""

import re

# C0 and C1 controls, DEL, line separators and bidirectional overrides.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(line: str) -> str:
    """Replace each control character in `line`, newlines included, by its backslash escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], line)
