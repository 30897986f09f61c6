"""Parameters that are one part of a whole tensor. See Note [Parts]."""
