"""An environment and an algorithm for marlkit."""
