"""Networks: actors, critics and mixers."""
