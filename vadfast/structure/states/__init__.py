"""What rows share within groups and over time: a linear Gaussian model, and chains for lasting categories."""
