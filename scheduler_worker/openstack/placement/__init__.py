"""The HTTP clients of Placement and Neutron."""
