"""What a fitted model says of new rows: means, draws and densities."""
