"""One thin adapter per host. Only these modules touch a host's private names."""
