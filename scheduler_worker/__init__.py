"""A scheduler for compute clouds. Only `client` and `plugin` are public."""
