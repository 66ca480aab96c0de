"""The public functions. Each checks its input once, so that every backend says the same."""
