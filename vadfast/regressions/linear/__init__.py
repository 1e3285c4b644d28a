"""The linear part: a multivariate normal, its prior, and the doubt about its coefficients."""
