"""A forecaster's configuration, and the module that surrounds its network."""
