"""What the estimators share: data containers, scales, layers and training."""
