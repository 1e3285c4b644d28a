"""The linear model that training starts from."""
