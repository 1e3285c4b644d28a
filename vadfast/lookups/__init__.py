"""Group-bys: what the training rows that share a few values with a row say of its gaps."""
