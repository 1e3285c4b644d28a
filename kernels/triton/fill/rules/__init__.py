"""The kernels that keep a model's found rules. vadfast/rules defines them."""
