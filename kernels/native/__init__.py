"""The backends that are built from `csrc/`."""
