"""Speed and memory, as ratios measured in one run. Start with `tox -e bench`."""
