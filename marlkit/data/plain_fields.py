"""The role of each field in a file of plain arrays, by its name."""

import re

from marlkit.data.fields import Field, FieldOpeners, check_total

SEEN_AXES = {
    "observations": ("agents", "features"),
    "masks": ("agents", "actions"),
    "states": ("state features",),
}
_SPELLINGS = {
    "observations": ("obs",),
    "masks": ("action_masks", "action_mask", "avail_actions", "legals", "infos.legals"),
    "states": ("state", "infos.state"),
    "actions": ("action",),
    "rewards": ("reward",),
    "lengths": ("episode_lengths",),
    "terminals": ("terminal", "terminated", "terminations"),
    "truncations": ("truncated", "timeouts"),
    "dones": ("done", "episode_terminals"),
}
ROLES = {
    prefix + spelling: prefix + role
    for role, others in _SPELLINGS.items()
    for spelling in (role, *others)
    for prefix in (("", "final_", "next_") if role in SEEN_AXES else ("",))
}

_COMPLETE_FLAGS = ("terminals truncations", "terminals dones", "truncations dones")
_SIGNIFICANT_NAMES = (
    (
        r"(next|final|last|terminal|new)_?obs|obs[a-z]*_?(next|2$)",
        "next_observations or final_observations",
        ("next_observations", "final_observations"),
    ),
    (
        r"done|termin(al|at)(?!_?obs)|trunc|time_?out|discounts|bad_mask",
        "terminals, truncations or dones",
        _COMPLETE_FLAGS,
    ),
    (r"filled|valid(_steps)?$|padd(ed|ing)|(\b|_)len(gth)?s$", "lengths", ("lengths",)),
    (
        r"(episode|eps?|traj[a-z]*)_?(start|end|id|ind)|is_(first|last)|^(firsts?|resets?)$",
        "lengths",
        ("lengths", "dones", "terminals truncations"),
    ),
    (
        r"episode_(length|limit)$|time_limit$|max_(episode_)?(steps|cycles)|horizon",
        "the argument episode_length (--episode-length)",
        ("episode_length", "lengths terminals", *_COMPLETE_FLAGS),
    ),
    (r"(?<!bad_)mask|avail|legal|alive|(\b|_)active|(\b|_)dead", "masks", ("masks",)),
    (r"(global|world|env|central)_?state|share_obs", "states", ("states",)),
)
"""A pattern of unknown names, what replaces such a field, and the roles that make it redundant."""


def open_fields_by_role(openers: FieldOpeners, episode_length: int | None) -> dict[str, Field]:
    """Open the fields that have a role, by the values of `ROLES`.

    Raises:
        ValueError: If a role is missing or given twice, if the fields are too large, or if
            ignoring an unknown field could change the episodes.
    """
    names: dict[str, str] = {}
    for name in filter(ROLES.__contains__, openers):
        if (other := names.setdefault(ROLES[name], name)) != name:
            raise ValueError(f"it has both {other} and {name}, which mean the same")
    required = [role for role in SEEN_AXES if {f"final_{role}", f"next_{role}"} & names.keys()]
    for role in ("observations", "actions", "rewards", *required):
        if role not in names:
            raise ValueError(f"it has no field {role}, only {', '.join(openers)[:300] or 'none'}")
    supplied = {*names, *(["episode_length"] if episode_length else [])}
    for name in (name for name in openers if name not in ROLES):
        for pattern, replacement, alternatives in _SIGNIFICANT_NAMES:
            is_redundant = any(supplied.issuperset(roles.split()) for roles in alternatives)
            if not is_redundant and re.search(pattern, name.lower()):
                raise ValueError(
                    f"its field {name!r} is unknown, and ignoring it could change the episodes. "
                    f"Supply its content as {replacement}, or remove it"
                )
    fields = {role: openers[name]() for role, name in names.items()}
    check_total(sum(abs(field.bytes) for field in fields.values()))
    return fields
