"""The commands that train and predict. Only `arguments` loads without the estimators extra."""
