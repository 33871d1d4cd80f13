"""Everything that talks to OpenStack's own services, or runs Nova's own code."""
