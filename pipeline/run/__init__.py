"""Training runs: the config, the actor loop, the learner and the roles that host them."""
