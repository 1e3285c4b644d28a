"""The figures of docs/prediction-accuracy.md."""
