"""What the machine that runs the tests has."""

import jax

# For a test that means as much on one device, so that it also runs where there is one GPU.
UP_TO_TWO = min(2, jax.local_device_count())
