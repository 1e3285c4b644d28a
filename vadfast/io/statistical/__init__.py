"""The files of Stata, SPSS and SAS, through pyreadstat. It reads and writes them whole."""
