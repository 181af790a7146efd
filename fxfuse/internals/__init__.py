"""Every use of the private API of torch."""
