"""Policy iteration on the host, in double precision or more, with a proof of its result."""
