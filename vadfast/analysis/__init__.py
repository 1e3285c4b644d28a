"""Keeps the terms of a user's analyses in the draws (Bartlett, Seaman, White and Carpenter, 2015)."""
