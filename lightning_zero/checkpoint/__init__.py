"""Checkpoints on storage: atomic files, and the sharded format."""
