"""The sharded optimizer, and how gradients reach it. Nothing here knows of Lightning."""
