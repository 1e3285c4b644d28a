"""The model file: writing it, and reading every version of it."""
