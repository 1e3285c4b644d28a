"""One sheet of an Excel workbook.

openpyxl reads it, and writes a new one. Fills are spliced into the sheet's own XML, since a workbook that
openpyxl has read and saved has lost its charts, its formulas' values and the last digit of its numbers.
"""
