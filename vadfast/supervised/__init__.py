"""Prediction from rows with gaps (Ipsen, Mattei and Frellsen, 2020). docs/reference/estimators.md gives the method."""
