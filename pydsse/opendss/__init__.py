"""The only user of OpenDSS: scripts to feeders, and simulation with moving controls."""
