"""The estimators at their defaults, against the methods that a practitioner would try first."""
