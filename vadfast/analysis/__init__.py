"""Keeps the terms of the analyses that a user names in the draws (Bartlett, Seaman, White and Carpenter, 2015)."""
