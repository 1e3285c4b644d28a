"""The names in `model.history`."""

CURVES = ("loss", "held_out_epoch", "held_out_loss")
# Each has an entry for every column of the table, which is NaN where it does not apply.
NUMERIC_ERRORS = ("held_out_rmse", "column_mean_rmse")
CATEGORICAL_ERRORS = ("held_out_error_rate", "column_mode_error_rate")
ERRORS = NUMERIC_ERRORS + CATEGORICAL_ERRORS
