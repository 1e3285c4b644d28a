"""Users' containers to tensors and back. Nothing here knows the model."""
