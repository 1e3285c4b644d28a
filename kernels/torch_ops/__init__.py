"""Ops in pure torch, with their types. A backend inherits each one for which it has no kernel."""
