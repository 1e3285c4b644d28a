"""The drivers behind `vadfast reproduce`. docs/reproduction.md is their manual."""
