"""Reads the units that are shipped in etc/systemd, as systemd would."""

import re

from tests.support.project import TOP


def command_of(unit, overrides):
    """Returns the words of the unit's command, and its variables after these overrides."""
    text = (TOP / f"etc/systemd/{unit}.service").read_text()
    variables = dict(re.findall('^Environment="(.*?)=(.*)"$', text, re.M)) | overrides
    line = re.search("^ExecStart=/usr/bin/env (.*)$", text, re.M)[1]
    return re.sub(r"\$(\w+)", lambda found: variables[found[1]], line).split(), variables
