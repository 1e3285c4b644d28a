# Run by mice.py. Tables come and go as doubles in column order, with categories as codes from 0.
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
method <- arguments[2]
draws <- as.integer(arguments[3])
seed <- as.integer(arguments[4])

kinds <- readLines("kinds")
cells <- readBin("partial", "double", file.size("partial") / 8)
cells[is.nan(cells)] <- NA
table <- as.data.frame(matrix(cells, ncol = length(kinds)))
for (column in which(kinds != "number")) {
  table[[column]] <- factor(table[[column]], ordered = kinds[column] == "ordered")
}

# For numbers, two categories, more of them, and ordered ones.
methods <- list(
  default = c("pmm", "logreg", "polyreg", "polr"),
  norm = c("norm", "logreg", "polyreg", "polr"),
  cart = rep("cart", 4)
)
# By default mice leaves the gaps of constant and collinear columns unfilled. With eps above 0 it also drops
# predictors that are collinear or small in scale, which regressions need but which only handicaps trees.
invisible(lapply(c("mice", "rpart"), loadNamespace))
start <- proc.time()
imputed <- mice::mice(
  table, m = draws, defaultMethod = methods[[method]], seed = seed, printFlag = FALSE,
  remove.constant = FALSE, remove.collinear = FALSE, eps = if (method == "cart") 0 else 1e-4
)
writeLines(format(sum((proc.time() - start)[1:2])), "seconds")

as_numbers <- function(column) if (is.factor(column)) as.numeric(levels(column))[column] else column
output <- file("completed", "wb")
for (draw in seq_len(draws)) {
  writeBin(unlist(lapply(mice::complete(imputed, draw), as_numbers), use.names = FALSE), output)
}
close(output)
