"""The former place of `outputs.replacing`."""

from .outputs import replacing as replacing
