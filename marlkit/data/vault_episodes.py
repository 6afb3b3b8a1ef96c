"""OG-MARL's episodes in a Vault: plain arrays end to end, with no final observations."""

from pathlib import Path

from marlkit.core.episodes import Shard
from marlkit.core.spec import TeamSpec
from marlkit.data.end_flags import is_ever_set
from marlkit.data.fields import Sizes, reading
from marlkit.data.plain_episodes import convert_plain_fields
from marlkit.data.plain_fields import SEEN_AXES, open_fields_by_role
from marlkit.data.vault_store import open_vault


def read_vault_episodes(
    directory: Path, limit: int | None, shared_reward: bool | None
) -> tuple[TeamSpec, list[Shard]]:
    with reading(directory):
        fields = open_fields_by_role(open_vault(directory), limit)
        # Otherwise an image's extra axis would be read as the padded layout.
        Sizes().fit(fields["observations"], "steps", *SEEN_AXES["observations"])
        # OG-MARL's SMAC never sets truncations: a time-out is among the terminals.
        if "dones" not in fields and not is_ever_set(fields.get("truncations")):
            fields["dones"] = fields.pop("terminals")
        return convert_plain_fields(fields, limit, shared_reward)
