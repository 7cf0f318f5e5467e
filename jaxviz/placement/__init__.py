"""Records of where leaves live, and the readers that make them."""
