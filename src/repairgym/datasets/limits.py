"""How large an input may be. Sizes count characters, or bytes in a Parquet file."""

from repairgym.patches.parse import MAX_PATCH_CHARACTERS

MAX_PATCH = MAX_PATCH_CHARACTERS
MAX_ROW = 128 * 2**20
MAX_EXPANSION = 200
"""How many times its own size a gzip file may unpack to, once it is larger than two rows may be."""


def oversized(patch: str | None) -> str:
    """What is wrong with the size of a patch, if anything."""
    if patch is None or len(patch) <= MAX_PATCH:
        return ""
    return f"has {len(patch):,} characters, over the limit of {MAX_PATCH:,}"
