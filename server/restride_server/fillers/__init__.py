"""Makes parameters and inputs that a model runs on."""
