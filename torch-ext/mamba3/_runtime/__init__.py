"""What every operator shares: registration, the choice of backend, checks and warnings."""
