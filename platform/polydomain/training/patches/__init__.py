"""Train and calibrate a branch of the patch head."""
