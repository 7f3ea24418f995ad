"""Drawing text as handwriting, from the letters of fonts."""
