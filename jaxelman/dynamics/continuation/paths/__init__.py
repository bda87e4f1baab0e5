"""The path follower and its events, for any kind of solution. It runs on the host."""
