"""The ways to choose among the nodes that pass, which `[scheduler] driver` selects."""
