"""The stages of the chunked scan, which serving engines call one by one."""
