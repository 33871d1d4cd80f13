"""What a request implies about its host, which is added to it before any filter runs."""
