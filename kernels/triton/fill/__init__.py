"""The kernels that join the ops into a whole fill or draw. `vadfast.inference.card` makes their tables."""
