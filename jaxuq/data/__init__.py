"""From tables to readings, and from readings to a `Summary`."""
