"""Reading users' series, in any layout, into a `Panel`."""
