"""Markdown for tables of results, and for the verdict on a claim."""

import math
from collections import Counter

from marlkit.reports.tables import markdown_table


def table(title, note, headings, rows, labels=1):
    """Without the rows that have only their `labels`."""
    rows = [row for row in rows if any(row[labels:])]
    body = markdown_table(headings, rows) if rows else "No such job has finished."
    return f"## {title}\n\n{note}\n\n{body}"


def claim(title, larger, smaller, cases, ties_hold=False):
    """That in each case `(label, a, b)`, the figure `larger` exceeds the figure `smaller`."""
    cases = [(label, a, b) for label, a, b in cases if not (math.isnan(a) or math.isnan(b))]
    tie = "for" if ties_hold else "tie"
    sides = [tie if math.isclose(a, b) else "for" if a > b else "against" for _, a, b in cases]
    count = Counter(sides)
    if count["for"] and count["against"]:
        verdict = "Mixed"
    else:
        verdict = "Held" if count["for"] else "Failed" if count["against"] else "Undecided"
    tally = f"{count['for']} for, {count['against']} against, {count['tie']} tied"
    rows = [
        (label, f"{a:,.6g}", f"{b:,.6g}", side)
        for (label, a, b), side in zip(cases, sides, strict=True)
    ]
    figures = f"\n\n{markdown_table(['Case', larger, smaller, 'Evidence'], rows)}" * bool(rows)
    return f"### {title}\n\n**{verdict}**: {tally}.{figures}"
