"""Rules between the cells of a row: their language, their solver, and the search for them in a table."""
