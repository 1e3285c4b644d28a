"""The figures of docs/validity.md, and the output in docs/guide/survey.md."""
