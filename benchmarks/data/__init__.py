"""The tables that are measured on, and how their cells are hidden and scored."""
