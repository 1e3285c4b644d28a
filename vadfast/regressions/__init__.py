"""A regression for each column on the others, which `impute` and `draw` use beside the latent model."""
