"""What vadfast is compared with."""
