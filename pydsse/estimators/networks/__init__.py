"""The neural estimators. Every architecture maps (batch, window, features) to (batch, window, outputs), causally."""
