"""The batch solver: ask each node once how many instances it can take, and at what cost."""
