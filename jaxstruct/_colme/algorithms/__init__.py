"""ColME and the algorithms that it is compared with."""
