"""What keeps a GPU busy in training, whichever backend runs on it."""
