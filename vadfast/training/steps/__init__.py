"""Other ways to train, each built on the usual step."""
