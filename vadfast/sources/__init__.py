"""Whatever a user passes as X, read a batch at a time: for training, and for filling."""
