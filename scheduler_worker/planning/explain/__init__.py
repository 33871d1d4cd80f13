"""Why a request would be placed where it would, or refused."""
