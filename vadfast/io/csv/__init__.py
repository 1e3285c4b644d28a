"""CSV and TSV files, read as people save them and written back with every observed byte in place."""
