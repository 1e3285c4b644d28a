"""pandas, Polars and Arrow frames to tensors and back."""
