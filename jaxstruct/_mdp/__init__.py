"""MDPs, count tables and exact planning."""
