"""The kernels that join the ops into a whole fill. `vadfast.inference.card` makes their tables."""
