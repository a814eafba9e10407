"""What calibration believes before any reading, beyond the estimator's assumptions. docs/calibrate.md gives the reasons."""

import numpy as np

CONFIDENT = 0.9  # the probability from which a finding is applied
WORTH_LISTING = 0.5
SURE_OF_SCRIPT = 0.01  # above this probability of an error, the readings cannot tell

# The probability of each error, for one thing that could have it
WRONG_TRANSFORMER = 0.02
NEAREST_TRANSFORMERS = 40  # that could be the right one
NEARNESS = 1.5  # the k-th nearest transformer is k to this power less likely than the nearest
WRONG_LABEL = 0.005
WRONG_CLOCK = 0.002
WRONG_SIGN = 0.002
WRONG_GAIN = 0.003
WRONG_MULTIPLIER = 0.001
UNDER_RECORDING = 0.01
STOPPED = 0.2  # of a meter that records next to nothing
GENERATION = 0.05
BLOWN_FUSES = 0.05  # on one or two phases of a bank
WRONG_SETTING = 0.1  # of a regulator
WRONG_SWITCHING = 0.05  # of an open tie
CHANGED = 0.001  # that an error began or ended during the history

# Sizes of errors, as natural logarithms. Each is as likely as the next.
VOLTAGE_GAINS = np.geomspace(0.005, 0.15, 100)
FLOW_GAINS = np.geomspace(0.1, 2.5, 100)
UNRECORDED = np.geomspace(0.3, 2.5, 100)  # of a customer's power, against what the meter records
MULTIPLIERS = np.geomspace(0.65, 2.5, 100)  # by which it records too much: a wrong one is 2 or more
POWER_TOLERANCE = 0.1  # of such a size: the likeness of neighbours' habits alone can shift it so far
LEAST_DATED_GAIN = 0.4  # a smaller change in a customer's effect could be one of power factor
TAP_STEPS = ((0.025, 0.35), (0.05, 0.15))  # off the script's, each way; its share of the probability

# Spreads of lasting parameters, until the feeder's own are learned
TRANSFORMER_SPREAD = 0.15
REACTANCE_SPREAD = 0.15  # against the resistance
ASYMMETRY_SPREAD = 0.1  # of a conductor's own impedance
SLOPE_SPREAD = 0.15  # of kvar for each further kW
KIND_SPREAD = 0.15  # of the impedances of one kind together
IMPEDANCE_TOLERANCE = 0.03  # within which the script is right: a conductor's temperature alone does more
TAIL_DEGREES = 4.0  # of Student's t

NOISE_SHARE = 0.1  # of a meter's declared sigma, until its noise is learned
LEAST_ERROR = 1e-4  # of a reading: about what the linearisation leaves
SHORTEST_PERIOD_HOURS = 1 / 60  # meters smooth their readings over seconds, each in its own way
OUTLIER = 7.0  # in a meter's own usual deviations
