"""A feeder's elements, and the arrays that are compiled from them. No OpenDSS."""
