"""The PP-OCRv6 recognisers, as kraken 7.1 builds them."""
