"""The learner protocol, optimistic planning and the UCRL family."""
