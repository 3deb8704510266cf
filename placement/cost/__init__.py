"""What a plan costs, worked out without running it."""
