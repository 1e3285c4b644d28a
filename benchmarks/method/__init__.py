"""The figures of docs/method.md and docs/reference/posteriors.md."""
