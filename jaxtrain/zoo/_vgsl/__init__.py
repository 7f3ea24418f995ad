"""Recognisers described in VGSL, the notation of Tesseract and kraken."""
