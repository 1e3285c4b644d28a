"""What the analyst knows and one row cannot show: rules between columns, groups of rows, and time."""
