"""The helpers that reward files written for VeRL-Omni import."""
