"""covey's rewards for images, under VeRL-Omni's names."""
