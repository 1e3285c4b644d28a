"""Prediction from rows with gaps (Ipsen, Mattei and Frellsen, 2020)."""
