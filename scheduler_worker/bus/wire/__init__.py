"""Every message version, to and from the model."""
