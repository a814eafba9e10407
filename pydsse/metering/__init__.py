"""What a reading means: channels, sensors and the measurement function."""
