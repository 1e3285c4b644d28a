"""What a numeric column's values are: codes, a scale, an angle, marks of gaps, or the numbers of the rows."""
