"""Back ends: the host and, through one implementation, each GPU vendor."""
