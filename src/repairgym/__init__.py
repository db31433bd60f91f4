"""The gym where language-model agents learn to repair real software."""
