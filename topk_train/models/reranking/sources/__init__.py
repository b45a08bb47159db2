"""Sources of candidates and of evidence, one to a file. Each file names its class `SOURCE`."""
