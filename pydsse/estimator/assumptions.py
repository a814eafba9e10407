"""What is believed before any reading. docs/estimator.md gives the reason for each figure.

A spread is a standard deviation. Those of devices are shares of their nominal power, and those of voltages per unit.
"""

import numpy as np

# Devices, until their history is known
SHARED_SPREAD = 0.6  # of all the devices of a kind together
OWN_SPREAD = 0.4
POWER_FACTOR_SPREAD = 0.15  # across the nominal power
POWER_FACTOR_SHARES = ((1 / 16, 0.25), (1 / 4, 0.35), (1, 0.4))  # of that variance, in the mean; probability
UNMETERED_SPREAD = 0.2  # of the unmetered devices together, against the metered ones
MOST_DRIFT = 9.0  # times the history's variance that a later season may have
MEMORY_HOURS = 2.0
WHITE_SHARE = 0.5  # of a device's own variance, which no other step shares
IDLE_VARIANCE = 0.25  # inside an interval in which it draws nothing, against one at its usual size
PLACEHOLDER_KVA = 0.05  # a smaller nominal power says nothing of the device's size

# The source
SOURCE_SPREAD = 0.03
ANGLE_SPREAD = 0.02  # radians
UNBALANCE_SPREAD = 0.002
STILL_PROBABILITY = 0.5  # that one of those never moves, as in a simulation
SCRIPTED_PROBABILITY = 0.2  # that one which never moves is exactly the script's

# Rare departures: a spread to add, and its probability in one step
OWN_JUMP = (3.0, 2e-2)  # in the device's own spreads
SIZE_JUMPS = ((2.0, 3e-3), (8.0, 3e-4), (np.inf, 1e-5))  # in its sizes, up to what its supply can carry
LASTING_JUMP_SHARE = 1e-3  # of a device's steps that those put four sigmas out, with the next step too
SOURCE_JUMPS = ((0.01, 3e-3), (0.1, 1e-3))
STEP_DEGREES = 20.0  # of Student's t, for all of a step's variances together
FORGETTING_PROBABILITY = 1e-4  # that a process starts afresh in one step

# Meters
STEADY_SHARES = (
    (0.0, 0.1),
    (0.01, 0.1),
    (0.1, 0.2),
    (0.3, 0.3),
    (1.0, 0.3),
)  # of a declared variance; probability
STEADY_SHARE = sum(share * probability for share, probability in STEADY_SHARES)
NOISE_FLOOR = 0.25  # a share of power or current is taken of at least this much of the usual apparent value
EXACT = 1e-5  # of a channel's size: the least sigma, which keeps exact readings that repeat each other apart
GROSS_PROBABILITY = 3e-3
GROSS_ENERGY_PROBABILITY = 3e-5  # of a plausible size: a register counts, and has no glitches
GROSS_VOLTAGE_SPREAD = 0.05  # the half-width of a gross error; for other readings, their usual size
FLIPPED_PROBABILITY = 3e-3
DEAD_PROBABILITY = 1e-3  # that it reads exactly zero
BROKEN_SHARE = 1e-3  # of a meter's time
BROKEN_HOURS = 24.0
REJECTION_PROBABILITIES = (0.02, 0.7)  # that a reading is left out, if its meter is sound and if it is broken
BROKEN_NOTICE = 0.05  # a smaller probability of that changes no decision, so its step is not judged again
WRONG_STATE_PROBABILITY = 1e-2  # of a reported tap or status
PLAUSIBLE_VOLTAGE = 0.35  # away from the usual
PLAUSIBLE_SIZES = 20.0
TAP_RANGE = (0.75, 1.25)  # a reported ratio outside this is a fault, such as a step number

# Controls. Spreads are in their own steps
TAP_SPREAD = 8.0
SHOWN_TAP_SPREAD = 2.0  # readings that leave more cannot tell whether a tap is in its band
OTHER_STATUS_PROBABILITY = {"capcontrol": 0.5, "": 0.05}  # than the script's, by what moves the bank
POSITION_TOLERANCE = 0.2  # how far a wrong script can shift the apparent position
LINEAR_CONTROL_ERROR = 1e-3  # of a channel's size: no reading is more exact than a survey's linear controls
CHANGE_HOURS = (2000.0, 100.0, 12.0, 2.0)  # between changes that no relay explains
BY_HAND_PROBABILITY = 0.3  # that a reported tap is where a crew or other settings put it
UNREGULATED_PROBABILITY = 1e-3  # that a regulator does not follow the script's settings

# Controls that stop working
MALFUNCTION_SHARE = 1e-4  # of a control's time
RELAY_ERROR = 0.5  # in tap steps: of what the estimate says that a regulator senses
RELAY_VOLTAGE_ERROR, RELAY_FLOW_ERROR = 0.005, 0.1  # likewise for a capacitor's control, as shares
RELAY_HOURS = 0.5  # for which a relay's delay, or such an error, may keep it from acting

# Outages and switching. Rates are in a year
SWITCH_OPENINGS = 0.5  # of a switch, a fuse or a recloser
LINE_OPENINGS = 0.1  # of a primary line, whose fuse a script seldom shows
OTHER_OPENINGS = 0.02  # of a transformer or a service
ONE_CONDUCTOR = 0.3  # times as often, for each conductor alone
SUPPLY_LOSSES = 0.5
TRANSFERS = 2.0  # through each tie
LOOPS = 0.5
BANK_FAILURES = 0.5
SILENCES = 0.5  # times as often as a section goes off, its meters alone stop
STAGED_PROBABILITY = 0.3  # that a part of a section stays off when the rest is back
OUTAGE_HOURS = 3.0
SWITCHING_HOURS = 24.0
DROPOUT_SHARE = (0.1, 2.0)  # a beta distribution: of the meters that stop by chance at one step
FILLED_SHARE = 0.01  # of such silences that are written as zeros
HEARD_WITHOUT_SUPPLY = 3e-3  # that a meter in a dead section shows supply, being on another in truth
SUPPLIED_VOLTAGE = 0.8  # of the usual. Below half of that, a meter shows no supply
INTERRUPTION_VOLTAGE = 0.1  # below which a node is dead, as in IEEE 1159
VOLATILITY_STEPS = 12  # over which the flows stay as lively as they are
FLOW_STEP_DEGREES = 4.0  # of Student's t, for the flows' change from step to step
MISTIMED_PROBABILITY = 0.1  # that a change which only means show came up to an interval earlier or later
PATTERN_SPREAD = 1.0  # of a change's effect, against that at the mean load
SWITCHING_ERROR = 0.05  # a share of what switching does to a flow, from wrong phases and unrecorded energy
LASTING_EVIDENCE = 4.5  # in log-odds: what an error of three sigmas gives a wrong network at every step

# The script
PRIMARY_IMPEDANCE_SPREAD = 0.1
SERVICE_IMPEDANCE_SPREAD = 0.3
COMMON_IMPEDANCE_SPREAD = 0.05  # of all together
WRONG_PHASE_PROBABILITY = 0.05  # of a one-phase tap
WRONG_TAP = (0.025, 0.005)  # a step of a fixed tap, and the probability of it
SCRIPT_ERROR_SCALES = np.geomspace(
    0.003, 3, 7
)  # of those five, equally likely, for the primary and for the services
FLOW_ERROR = 0.01  # of a flow's apparent power, from losses and phases
WORST_VOLTAGE_ERROR = 0.06  # a steady error beyond this is a broken meter
WORST_FLOW_ERROR = 0.25  # likewise, as a share of any other reading's usual size
TAIL_DEGREES = 3.0  # of Student's t, for the script's errors

PRIOR_WEIGHT = 4.0  # a fitted variance starts as if this many readings had shown the assumed one
