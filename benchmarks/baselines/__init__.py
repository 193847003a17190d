"""The followers that people would write without followd. They share no code with it."""
