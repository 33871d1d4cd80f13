"""Importing nova.conf looks for this machine's address by probing a route. Answer for it."""

from oslo_utils import netutils

netutils.get_my_ipv4 = lambda: "127.0.0.1"
netutils.get_my_ipv6 = lambda: "::1"
