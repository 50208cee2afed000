"""`odeint` and `cdeint`: torchdiffeq's and torchcde's arguments, in front of the solver."""
