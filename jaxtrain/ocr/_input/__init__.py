"""From files to prepared lines."""
