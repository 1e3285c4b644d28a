"""Finds the rules that every observed row obeys, and that chance cannot explain."""
