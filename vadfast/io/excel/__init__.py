"""One sheet of an Excel workbook.

openpyxl reads it. To write, cells are spliced into the sheet's own XML: a workbook that openpyxl has saved
has lost its charts, its formulas' values and the last digit of its numbers.
"""
