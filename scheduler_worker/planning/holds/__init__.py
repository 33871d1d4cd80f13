"""Finding nodes for the slots of holds, at first and when a node fails them."""
