"""The gated RMS norm between the scan and the output projection."""
