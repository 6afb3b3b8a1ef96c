"""PettingZoo environments as arrays, and arrays as PettingZoo environments."""
