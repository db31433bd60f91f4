"""The soak: many awkward episodes under kills and a full disk, each checked against what its policy knows."""
