"""`simulate`: a run of the engine, with the measures that were asked for."""
