"""Plans of moves, each a short program on one mechanism: `moving.Mover`."""
