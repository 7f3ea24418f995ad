"""The two jobs of `jaxtrain demo`, written as a user would write them.

co2.csv holds weekly carbon dioxide at Mauna Loa, measured by C. D. Keeling and T. P. Whorf
(Scripps Institution of Oceanography, 2004). It is in the public domain.
"""

from jaxtrain._demo._forecasting import forecast_co2
from jaxtrain._demo._recognition import read_lines
