"""Which machines to use, where, and at what price."""
